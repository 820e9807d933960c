"""Computes the SHA256 of files, in parallel."""

import hashlib
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from core.base.errors import BadInput


def sha256_of_file(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise BadInput(f"{path} cannot be read: {error.strerror}.") from error


def sha256_of_files(files: Mapping[str, Path]) -> dict[str, str]:
    # hashlib releases the GIL, so the threads hash files in parallel.
    with ThreadPoolExecutor(min(8, len(os.sched_getaffinity(0)))) as pool:
        return dict(zip(files, pool.map(sha256_of_file, files.values()), strict=True))


def sha256_of_listing(digests: Mapping[str, str]) -> str:
    """Returns one digest for a set of files: the SHA256 of their `sha256sum` lines, sorted by name."""
    lines = "".join(f"{digest}  {name}\n" for name, digest in sorted(digests.items()))
    return hashlib.sha256(lines.encode(errors="surrogateescape")).hexdigest()
