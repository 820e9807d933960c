"""Keeps a release's source in a zip file, and reads it back from there or from a checkout.

The source is read into memory before it is hashed, so the bytes that are checked are the bytes that then run.
"""

import hashlib
import io
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path

from core.base.errors import BadInput
from core.base.hashing import sha256_of_listing
from core.base.inside_path import is_inside
from core.base.upgrade import source_patterns
from harness.host.source import CODE_PATTERNS, RESOURCE_PATTERNS

Source = dict[str, bytes]
"""The content of each file, by its path in a checkout."""
MAX_SOURCE_BYTES = 64 << 20


def read_source(files: Mapping[str, Path]) -> Source:
    return {name: path.read_bytes() for name, path in files.items()}


def files_under(folder: Path, patterns: tuple[str, ...] = ("**/*",)) -> dict[str, Path]:
    paths = (path for pattern in patterns for path in sorted(folder.glob(pattern)) if path.is_file())
    return {path.relative_to(folder).as_posix(): path for path in paths}


def source_digest(source: Source) -> str:
    return sha256_of_listing({name: hashlib.sha256(content).hexdigest() for name, content in source.items()})


def archive_of(source: Source) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in sorted(source.items()):
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)  # with no time or owner
    return buffer.getvalue()


def read_archive(path: Path, sha256: str) -> Source:
    """Returns the source in an archive, and raises unless it has this digest."""
    hint = "Restore it from a good copy, or give --source a checkout of that release."
    try:
        with zipfile.ZipFile(path) as archive:
            entries = archive.infolist()
            if sum(entry.file_size for entry in entries) > MAX_SOURCE_BYTES:
                raise BadInput(f"{path} unpacks to more than {MAX_SOURCE_BYTES >> 20} MiB.", hint)
            source = {entry.filename: archive.read(entry) for entry in entries}
    except (OSError, ValueError, RuntimeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise BadInput(f"{path} cannot be unpacked: {error}.", hint) from error
    if not all(map(is_inside, source)) or source_digest(source) != sha256:
        raise BadInput(f"{path} does not hold the source whose digest is {sha256}.", hint)
    return source


def read_checkout(folder: Path) -> Iterator[Source]:
    """Yields a checkout's source by each rule that a digest may have been taken by."""
    for patterns in source_patterns(CODE_PATTERNS):
        yield read_source(files_under(folder, (*patterns, *RESOURCE_PATTERNS)))
