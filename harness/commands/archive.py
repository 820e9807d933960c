"""Splits a folder into the parts of an archive, and rebuilds it. Either goes on from where it was interrupted.

The files are concatenated in the order that archive.json lists them, and that one stream is split into parts.
"""

import fcntl
import hashlib
import os
import re
import stat
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field, NonNegativeInt

from core.base.documents import Document, InsidePath, document_text, sync
from core.base.errors import BadInput, NoResources
from core.base.hashing import sha256_of_file, sha256_of_files
from harness.host.machine import free_disk
from harness.inputs.hub import refuse_unreadable

MANIFEST = "archive.json"
PART_BYTES = 64 * 2**20
CHUNK_BYTES = 2**20
PACKING, RESTORING, UNFINISHED = ".packing", ".restoring", "part-unfinished"
Sha256 = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]


class ArchivePart(BaseModel):
    bytes: NonNegativeInt
    """Its size."""
    sha256: Sha256
    """Its hash."""


class PackedFile(ArchivePart):
    path: InsidePath
    """Its path within the folder."""
    executable: bool = False
    """Whether it may be run."""


class ArchiveManifest(Document):
    """Reference: files > Archives

    An archive is a folder's files, end to end, split into parts of {PART_BYTES}. archive.json is written last.
    """

    folders: list[InsidePath]
    """The folders within the packed one."""
    files: list[PackedFile]
    """The files, in their order in the stream."""
    parts: list[ArchivePart]
    """The parts, whose files are named `part-000000` and so on."""


def part_file(index: int) -> str:
    return f"part-{index:06}"


@contextmanager
def claim_target(target: Path, source: Path, marker: str, owner: str) -> Iterator[None]:
    """Creates the target folder, and marks it as in progress by writing `owner` to the file `marker`.

    The folder must be new, empty, or left by an interrupted attempt with the same owner. The mark is locked meanwhile,
    and stays after an error.
    """
    if target.resolve().is_relative_to(source.resolve()) or source.resolve().is_relative_to(target.resolve()):
        raise BadInput(
            f"{target} and {source} overlap: one is inside the other.",
            "Name another folder with --out.",
            cause="out_inside_source",
        )
    is_ours = (target / marker).is_file() and (target / marker).read_bytes() in (os.fsencode(owner), b"")
    if target.exists() and not is_ours and (not target.is_dir() or any(target.iterdir())):
        raise BadInput(
            f"{target} already exists, and is never overwritten.",
            "Name another folder with --out.",
            cause="output_exists",
        )
    target.mkdir(parents=True, exist_ok=True)
    with (target / marker).open("ab", buffering=0) as mark:
        try:
            fcntl.flock(mark, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BadInput(
                f"another command is writing to {target}.", "Let it finish.", cause="output_in_use"
            ) from None
        mark.truncate(0)
        mark.write(os.fsencode(owner))
        yield
        (target / marker).unlink()


def check_disk_space(target: Path, needed: int) -> None:
    written = sum(path.stat().st_size for path in target.rglob("*") if path.is_file())
    if (free := free_disk(target)) < needed - written:
        raise NoResources(
            f"{target} needs {needed - written:,} more bytes, but {free:,} are free.",
            "Free some space.",
            cause="disk_too_small",
        )


def write_durably(path: Path, temporary: Path, chunks: Iterable[bytes | bytearray]) -> None:
    with temporary.open("wb") as file:
        for chunk in chunks:
            file.write(chunk)
        file.flush()
        os.fsync(file.fileno())
    temporary.replace(path)


def pack(source: Path, target: Path, part_bytes: int = PART_BYTES) -> ArchiveManifest:
    """After an interruption, it writes only the parts that are missing or incorrect."""
    if not source.is_dir():
        raise BadInput(f"there is no folder {source}.", cause="no_such_folder")
    folders, paths = _contents(source)
    with claim_target(target, source, PACKING, str(source.resolve())):
        return _pack(source, folders, paths, target, part_bytes)


def _pack(source: Path, folders: list[str], paths: list[Path], target: Path, part_bytes: int) -> ArchiveManifest:
    check_disk_space(target, sum(path.stat().st_size for path in paths))
    manifest = ArchiveManifest(folders=folders, files=[], parts=[])
    pending = bytearray()
    for path in paths:
        before, digest = path.stat(), hashlib.sha256()
        with path.open("rb") as file:
            while chunk := file.read(min(CHUNK_BYTES, part_bytes - len(pending))):
                digest.update(chunk)
                pending += chunk
                if len(pending) == part_bytes:
                    _add_part(manifest, target, pending)
            if (file.tell(), path.stat().st_mtime_ns) != (before.st_size, before.st_mtime_ns):
                raise BadInput(
                    f"{path} changed while it was being packed.",
                    "Run this again once nothing is writing to it.",
                    cause="changed_file",
                )
        name, executable = path.relative_to(source).as_posix(), bool(before.st_mode & stat.S_IXUSR)
        manifest.files.append(
            PackedFile(path=name, bytes=before.st_size, sha256=digest.hexdigest(), executable=executable)
        )
    if pending:
        _add_part(manifest, target, pending)
    for stale in target.iterdir():  # the folder may have shrunk since an interrupted attempt
        if (match := re.fullmatch(r"part-(\d{6,})", stale.name)) and int(match[1]) >= len(manifest.parts):
            stale.unlink()
    sync(target)
    write_durably(target / MANIFEST, target / UNFINISHED, [document_text(manifest.model_dump(mode="json")).encode()])
    return manifest


def _add_part(manifest: ArchiveManifest, target: Path, pending: bytearray) -> None:
    path = target / part_file(len(manifest.parts))
    part = ArchivePart(bytes=len(pending), sha256=hashlib.sha256(pending).hexdigest())
    if not (path.exists() and sha256_of_file(path) == part.sha256):
        write_durably(path, target / UNFINISHED, [pending])
    manifest.parts.append(part)
    pending.clear()


def _contents(source: Path) -> tuple[list[str], list[Path]]:
    """Returns the subfolders and files to pack. A link to a file counts as that file, since hub snapshots use links."""
    folders, files = [], []
    for parent, inner_folders, names in os.walk(source, onerror=refuse_unreadable):
        for path in (Path(parent, name) for name in (*inner_folders, *names)):
            if not path.name.isprintable():
                raise BadInput(
                    f"{path} has a name that is not plain Unicode text.", "Rename it.", cause="unprintable_name"
                )
            if path.is_file():
                files.append(path)
            elif path.is_dir() and not path.is_symlink():
                folders.append(path.relative_to(source).as_posix())
            else:
                raise BadInput(
                    f"{path} is not a file, a link to a file, or a folder.",
                    "Replace it, or move it out.",
                    cause="special_file",
                )
    return sorted(folders), sorted(files)


def read_archive_manifest(archive: Path) -> ArchiveManifest:
    if not (archive / MANIFEST).exists():
        raise BadInput(
            f"{archive} has no {MANIFEST}.",
            "That file is written last. Finish running `archive pack`, or finish copying the archive.",
            cause="incomplete_archive",
        )
    manifest = ArchiveManifest.read(archive / MANIFEST)
    names = [*manifest.folders, *(file.path for file in manifest.files)]
    in_files, in_parts = (sum(each.bytes for each in side) for side in (manifest.files, manifest.parts))
    if len(set(names)) < len(names) or in_files != in_parts:
        raise BadInput(
            f"{archive / MANIFEST} is inconsistent: it repeats a name, or its sizes do not add up.",
            "Copy it again.",
            cause="inconsistent_archive",
        )
    return manifest


def restore(archive: Path, target: Path) -> ArchiveManifest:
    """After an interruption, it keeps the files that are already correct."""
    manifest = read_archive_manifest(archive)
    _refuse_bad_parts(archive, manifest)
    # The marker's name includes the manifest's hash, so it cannot collide with a file that the manifest lists.
    owner = sha256_of_file(archive / MANIFEST)
    marker = f"{RESTORING}-{owner[:16]}"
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
    parts = {part_file(index): part for index, part in enumerate(manifest.parts)}
    found = sha256_of_files({name: archive / name for name in parts if (archive / name).is_file()})
    problems = [
        f"{name} is {'damaged' if name in found else 'missing'}."
        for name, part in parts.items()
        if found.get(name) != part.sha256 or (archive / name).stat().st_size != part.bytes
    ]
    if problems:
        raise BadInput(
            "\n".join([f"{archive} has missing or damaged parts.", *problems]),
            "Copy these parts again.",
            cause="damaged_parts",
        )


def _path_inside(target: Path, name: str) -> Path:
    if not (target / name).resolve().is_relative_to(target.resolve()):
        raise BadInput(
            f"{target / name} leads out of {target}, through a link.",
            "Restore into an empty folder.",
            cause="path_leads_out",
        )
    return target / name


def _bytes_of(file: PackedFile, position: int, archive: Path, part_starts: list[int]) -> Iterator[bytes]:
    digest, end = hashlib.sha256(), position + file.bytes
    for index in range(bisect_right(part_starts, position) - 1, bisect_right(part_starts, end - 1)):
        with (archive / part_file(index)).open("rb") as part:
            part.seek(position - part_starts[index])
            while chunk := part.read(min(CHUNK_BYTES, end - position)):
                digest.update(chunk)
                position += len(chunk)
                yield chunk
    if digest.hexdigest() != file.sha256:
        raise BadInput(
            f"{file.path} does not match its hash in {MANIFEST} once restored.",
            f"Copy {MANIFEST} again.",
            cause="wrong_hash",
        )
