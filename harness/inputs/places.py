"""The `Place` interface, which lists and fetches an input's files, and its local form. hub.py has the remote one."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from core.base.errors import BadInput


class Place(Protocol):
    @property
    def names(self) -> list[str]: ...

    @property
    def revision(self) -> str | None: ...

    def fetch(self, name: str) -> Path: ...


@dataclass(frozen=True)
class Folder:
    path: Path
    names: list[str]
    revision: None = None

    def fetch(self, name: str) -> Path:
        path = self.path / name
        if not path.is_file():
            raise BadInput(f"{path} is a link to a file that is gone.", "Copy it again, with `cp -L`.")
        return path


def open_folder(path: Path, deep: bool) -> Folder:
    def refuse(error: OSError) -> None:
        raise BadInput(f"{error.filename} cannot be read: {error.strerror}.") from error

    names = []
    for parent, folders, files in os.walk(path, onerror=refuse, followlinks=True):
        folders[:] = [name for name in folders if deep and not name.startswith(".")]
        names += [Path(parent, name).relative_to(path).as_posix() for name in files if not name.startswith(".")]
    return Folder(path, sorted(names))
