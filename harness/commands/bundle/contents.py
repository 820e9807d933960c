"""A bundle's files, planned with their sizes before any of them is written."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from harness.host.input_files import InputFile


@dataclass(frozen=True)
class Item:
    size: int
    write: Callable[[Path], object]
    sha256: str | None = None
    """The hash that the file must have once it is written, if that is known."""
    origin: str = ""

    @classmethod
    def copy(cls, file: InputFile) -> "Item":
        return cls(file.size, lambda target: shutil.copyfile(file.path, target), file.sha256, str(file.path))

    @classmethod
    def of_bytes(cls, content: bytes) -> "Item":
        return cls(len(content), lambda target: target.write_bytes(content))


Items = dict[str, Item]
"""By path in the bundle."""
