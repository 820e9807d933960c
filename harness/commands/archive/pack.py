"""Splits a folder into parts. When rerun after an interruption, it writes only the missing or incorrect parts."""

import hashlib
import os
import re
import stat
from pathlib import Path

from core.base.documents import document_text, sync
from core.base.errors import BadInput
from core.base.hashing import sha256_of_file
from harness.commands.archive.manifest import (
    CHUNK_BYTES,
    MANIFEST,
    PART_BYTES,
    ArchiveManifest,
    PackedFile,
    Part,
    part_name,
)
from harness.commands.archive.target import check_disk_space, claim_target, write_durably

MARKER, UNFINISHED = ".packing", "part-unfinished"


def pack(source: Path, target: Path, part_bytes: int = PART_BYTES) -> ArchiveManifest:
    if not source.is_dir():
        raise BadInput(f"there is no folder {source}.")
    folders, paths = _contents(source)
    with claim_target(target, source, MARKER, str(source.resolve())):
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
                    f"{path} changed while it was being packed.", "Run this again once nothing is writing to it."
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
    path = target / part_name(len(manifest.parts))
    part = Part(bytes=len(pending), sha256=hashlib.sha256(pending).hexdigest())
    if not (path.exists() and sha256_of_file(path) == part.sha256):
        write_durably(path, target / UNFINISHED, [pending])
    manifest.parts.append(part)
    pending.clear()


def _contents(source: Path) -> tuple[list[str], list[Path]]:
    """Returns the subfolders and files to pack. A link to a file counts as that file, since hub snapshots use links."""

    def refuse(error: OSError) -> None:
        raise BadInput(f"{error.filename} cannot be read: {error.strerror}.") from error

    folders, files = [], []
    for parent, inner_folders, names in os.walk(source, onerror=refuse):
        for path in (Path(parent, name) for name in (*inner_folders, *names)):
            if not path.name.isprintable():
                raise BadInput(f"{path} has a name that is not plain Unicode text.", "Rename it.")
            if path.is_file():
                files.append(path)
            elif path.is_dir() and not path.is_symlink():
                folders.append(path.relative_to(source).as_posix())
            else:
                raise BadInput(f"{path} is not a file, a link to a file, or a folder.", "Replace it, or move it out.")
    return sorted(folders), sorted(files)
