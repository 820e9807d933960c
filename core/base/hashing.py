"""Computes the SHA256 of files, and makes sure that what is read later is what was hashed.

Reference: models > Pins > What was hashed is what is used

A file that changes after Scorewright hashed it either has no effect, or stops the command with exit 2 and the file's
name.

- Each rank hashes a base model's or scorer's weights again once it has loaded them, and checks that nothing wrote to
  them meanwhile. They are then in the rank's own memory. They are copied there one tensor at a time, so the model is
  never held twice.
- Its config, tokenizer and templates are checked in the same way. A training run reads a private, verified copy.
- Data files and images are checked while they are copied into the cache.
- The cache's rows, images and reference values are hashed when they are read. Each image is hashed at every use, and a
  change to the tokenized rows stops the run at that update.
- Each rank hashes the shards of a checkpoint that it restores from.

If the base model has changed by the time that a run is resumed or restarted, that is refused.
"""

import hashlib
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Self

from core.base.errors import BadInput


def sha256_of_file(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise BadInput(f"{path} cannot be read: {error.strerror}.", cause="unreadable") from error


def sha256_of_files(files: Mapping[str, Path]) -> dict[str, str]:
    # hashlib releases the GIL, so the threads hash files in parallel.
    with ThreadPoolExecutor(min(8, len(os.sched_getaffinity(0)))) as pool:
        return dict(zip(files, pool.map(sha256_of_file, files.values()), strict=True))


def sha256_of_listing(digests: Mapping[str, str]) -> str:
    """Returns one digest for a set of files: the SHA256 of their `sha256sum` lines, sorted by name."""
    lines = "".join(f"{digest}  {name}\n" for name, digest in sorted(digests.items()))
    return hashlib.sha256(lines.encode(errors="surrogateescape")).hexdigest()


Stamp = tuple[int, int, int] | None


def stamp_of(path: Path) -> Stamp:
    """Returns a value that any write changes, or None if the file is gone. Unlike mtime, ctime cannot be set back."""
    try:
        state = path.stat()
    except OSError:
        return None
    return state.st_size, state.st_mtime_ns, state.st_ctime_ns


def changed_error(path: Path) -> BadInput:
    return BadInput(
        f"{path} changed after it was hashed.",
        "Put it back, or start again once nothing writes to it.",
        cause="changed_file",
    )


def refuse_other_bytes(path: Path, sha256: str) -> None:
    if not path.is_file() or sha256_of_file(path) != sha256:
        raise changed_error(path)


class FileGuard:
    """Wraps the reading of some files. On exit, raises unless they had the given hashes the whole time.

    The hashes show what the files hold at the end, and the stamps show that they held nothing else in between. So it
    works around any library's loader, provided that nothing stays mapped from the files.
    """

    def __init__(self, hashes: Mapping[Path, str]) -> None:
        self._hashes = hashes
        self._stamps = {path: stamp_of(path) for path in hashes}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None or issubclass(kind, Exception):  # a changed file is the likely cause of a loader's error
            self._refuse_other_bytes(list(self._hashes))
            if touched := self._touched():
                problem = f"{touched[0]} was written to, or had its times or permissions set, while it was being read."
                raise BadInput(problem, "Start again once nothing changes it.", cause="written_to")

    def refuse_if_changed(self) -> None:
        """For files that stay mapped, after each use. It hashes only those that were touched.

        It is less strict than the exit, because a `chmod` or a `touch` must not end a run that has trained for hours.
        """
        if touched := self._touched():
            self._stamps |= {path: stamp_of(path) for path in touched}
            self._refuse_other_bytes(touched)

    def _touched(self) -> list[Path]:
        return [path for path, stamp in self._stamps.items() if stamp_of(path) != stamp]

    def _refuse_other_bytes(self, paths: list[Path]) -> None:
        found = sha256_of_files({str(path): path for path in paths if path.is_file()})
        for path in paths:
            if found.get(str(path)) != self._hashes[path]:
                raise changed_error(path)
