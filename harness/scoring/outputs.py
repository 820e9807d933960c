"""Writes the scoring commands' output files atomically, and refuses to overwrite existing ones."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from core.base.errors import BadInput
from harness.host.paths import timestamped_name


def refuse_existing_file(path: Path | None) -> None:
    if path and (path.exists() or path.is_symlink()):
        raise BadInput(f"{path} already exists, and is never overwritten.", "Delete it, or name another file.")


@contextmanager
def atomic_text_writer(path: Path) -> Iterator[IO[str]]:
    """Opens a temporary file that becomes `path` on success. Open it before scoring, so that a bad path fails early."""
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary.touch()
    except OSError as error:
        raise BadInput(f"{path} cannot be written: {error.strerror}.") from error
    try:
        # backslashreplace writes a lone surrogate from the input back as the same JSON escape.
        with temporary.open("w", encoding="utf-8", errors="backslashreplace") as file:
            yield file
        temporary.rename(path)
    finally:
        temporary.unlink(missing_ok=True)


def default_output(name: str) -> Path:
    return timestamped_name(f"-{name}")
