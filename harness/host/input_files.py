"""An input file with its hash, and the checks that keep the two together until the file is used."""

import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from core.base.hashing import (
    FileGuard,
    Stamp,
    changed_error,
    refuse_other_bytes,
    sha256_of_file,
    sha256_of_files,
    stamp_of,
)


@dataclass(frozen=True)
class InputFile:
    name: str
    path: Path
    sha256: str
    size: int
    stamp: Stamp
    """Taken before the file was hashed."""
    pinned: bool = False


def hash_files(files: Mapping[str, Path]) -> list[InputFile]:
    stamps = {name: stamp_of(path) for name, path in files.items()}
    found = sha256_of_files(files)
    return [InputFile(name, path, found[name], path.stat().st_size, stamps[name]) for name, path in files.items()]


def refuse_if_changed(files: Iterable[InputFile]) -> None:
    """Raises if a file no longer has its hash. It reads only those that were touched since they were hashed."""
    for file in files:
        if stamp_of(file.path) != file.stamp:
            refuse_other_bytes(file.path, file.sha256)


def guard_of(files: Iterable[InputFile]) -> FileGuard:
    return FileGuard({file.path: file.sha256 for file in files})


def copy_of(file: InputFile, target: Path) -> InputFile:
    """Copies a file, and raises unless the copy has its hash."""
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(file.path, target)
    if sha256_of_file(target) != file.sha256:
        raise changed_error(file.path)
    return replace(file, path=target, stamp=stamp_of(target))


def in_folder(folder: str, files: Iterable[InputFile]) -> dict[str, InputFile]:
    """Names files as the inputs of a stage, which finds them in this subfolder."""
    return {f"{folder}/{file.name}": file for file in files}
