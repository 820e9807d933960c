"""The archive format, and the file handling that `pack` and `restore` share.

The files are concatenated in the order that archive.json lists them, and that one stream is split into parts.
"""

from typing import Annotated

from pydantic import BaseModel, Field, NonNegativeInt

from core.base.documents import Document
from core.base.inside_path import InsidePath

MANIFEST = "archive.json"
PART_BYTES = 64 * 2**20
CHUNK_BYTES = 2**20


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
