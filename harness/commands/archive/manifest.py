"""The archive format, and the file handling that `pack` and `restore` share.

The files are concatenated in the order that archive.json lists them, and that one stream is split into parts.
"""

import os
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Annotated

from pydantic import AfterValidator, BaseModel, Field, NonNegativeInt

from core.base.documents import Document
from core.base.errors import BadInput, NoResources

MANIFEST = "archive.json"
PART_BYTES = 64 * 2**20
CHUNK_BYTES = 2**20


def _inside(name: str) -> str:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or not path.parts or "\0" in name or str(path) != name:
        raise ValueError(f"{name!r} is not a plain path inside the folder")
    return name


InsidePath = Annotated[str, AfterValidator(_inside)]
Sha256 = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]


class Part(BaseModel):
    bytes: NonNegativeInt
    sha256: Sha256


class PackedFile(Part):
    path: InsidePath
    executable: bool = False


class ArchiveManifest(Document):
    folders: list[InsidePath]
    files: list[PackedFile]
    parts: list[Part]


def part_name(index: int) -> str:
    return f"part-{index:06}"


def claim_target(target: Path, source: Path, marker: str, owner: str) -> None:
    """Creates the target folder, and marks it as in progress by writing `owner` to the file `marker`.

    The folder must be new, empty, or left by an interrupted attempt with the same owner.
    """
    if target.resolve().is_relative_to(source.resolve()) or source.resolve().is_relative_to(target.resolve()):
        raise BadInput(f"{target} and {source} overlap: one is inside the other.", "Name another folder with --out.")
    is_ours = (target / marker).is_file() and (target / marker).read_bytes() in (os.fsencode(owner), b"")
    if target.exists() and not is_ours and (not target.is_dir() or any(target.iterdir())):
        raise BadInput(f"{target} already exists, and is never overwritten.", "Name another folder with --out.")
    target.mkdir(parents=True, exist_ok=True)
    (target / marker).write_bytes(os.fsencode(owner))


def refuse_without_room(target: Path, needed: int) -> None:
    written = sum(path.stat().st_size for path in target.rglob("*") if path.is_file())
    status = os.statvfs(target)
    if (free := status.f_bavail * status.f_frsize) < needed - written:
        raise NoResources(f"{target} needs {needed - written:,} more bytes, but {free:,} are free.", "Free some space.")


def write_durably(path: Path, temporary: Path, chunks: Iterable[bytes | bytearray]) -> None:
    with temporary.open("wb") as file:
        for chunk in chunks:
            file.write(chunk)
        file.flush()
        os.fsync(file.fileno())
    temporary.replace(path)
