"""Rebuilds a folder from its parts. When rerun after an interruption, it keeps the files that are already correct."""

import hashlib
from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path

from core.base.errors import BadInput
from core.base.hashing import sha256_of_file, sha256_of_files
from harness.commands.archive.manifest import CHUNK_BYTES, MANIFEST, ArchiveManifest, PackedFile, part_name
from harness.commands.archive.target import check_disk_space, claim_target, write_durably

MARKER = ".restoring"


def read_manifest(archive: Path) -> ArchiveManifest:
    if not (archive / MANIFEST).exists():
        raise BadInput(
            f"{archive} has no {MANIFEST}.",
            "That file is written last. Finish running `archive pack`, or finish copying the archive.",
        )
    manifest = ArchiveManifest.read(archive / MANIFEST)
    names = [*manifest.folders, *(file.path for file in manifest.files)]
    if len(set(names)) < len(names) or sum(each.bytes for each in manifest.files) != sum(
        each.bytes for each in manifest.parts
    ):
        raise BadInput(
            f"{archive / MANIFEST} is inconsistent: it repeats a name, or its sizes do not add up.", "Copy it again."
        )
    return manifest


def restore(archive: Path, target: Path) -> ArchiveManifest:
    manifest = read_manifest(archive)
    _refuse_bad_parts(archive, manifest)
    # The marker's name includes the manifest's hash, so it cannot collide with a file that the manifest lists.
    owner = sha256_of_file(archive / MANIFEST)
    marker = f"{MARKER}-{owner[:16]}"
    with claim_target(target, archive, marker, owner):
        _restore(archive, manifest, target, target / f"{marker}.unfinished")
    return manifest


def _restore(archive: Path, manifest: ArchiveManifest, target: Path, unfinished: Path) -> None:
    check_disk_space(target, sum(file.bytes for file in manifest.files))
    for folder in manifest.folders:
        _path_inside(target, folder).mkdir(parents=True, exist_ok=True)
    part_starts = [0, *accumulate(part.bytes for part in manifest.parts)]
    position = 0
    for file in manifest.files:
        path = _path_inside(target, file.path)
        if not (path.is_file() and sha256_of_file(path) == file.sha256):
            path.parent.mkdir(parents=True, exist_ok=True)
            write_durably(path, unfinished, _bytes_of(file, position, archive, part_starts))
        if file.executable:
            mode = path.stat().st_mode
            path.chmod(mode | (mode & 0o444) >> 2)
        position += file.bytes
    unfinished.unlink(missing_ok=True)


def _refuse_bad_parts(archive: Path, manifest: ArchiveManifest) -> None:
    parts = {part_name(index): part for index, part in enumerate(manifest.parts)}
    found = sha256_of_files({name: archive / name for name in parts if (archive / name).is_file()})
    problems = [
        f"{name} is {'damaged' if name in found else 'missing'}."
        for name, part in parts.items()
        if found.get(name) != part.sha256 or (archive / name).stat().st_size != part.bytes
    ]
    if problems:
        raise BadInput("\n".join([f"{archive} has missing or damaged parts.", *problems]), "Copy these parts again.")


def _path_inside(target: Path, name: str) -> Path:
    if not (target / name).resolve().is_relative_to(target.resolve()):
        raise BadInput(f"{target / name} leads out of {target}, through a link.", "Restore into an empty folder.")
    return target / name


def _bytes_of(file: PackedFile, position: int, archive: Path, part_starts: list[int]) -> Iterator[bytes]:
    digest, end = hashlib.sha256(), position + file.bytes
    for index in range(bisect_right(part_starts, position) - 1, bisect_right(part_starts, end - 1)):
        with (archive / part_name(index)).open("rb") as part:
            part.seek(position - part_starts[index])
            while chunk := part.read(min(CHUNK_BYTES, end - position)):
                digest.update(chunk)
                position += len(chunk)
                yield chunk
    if digest.hexdigest() != file.sha256:
        raise BadInput(f"{file.path} does not match its hash in {MANIFEST} once restored.", f"Copy {MANIFEST} again.")
