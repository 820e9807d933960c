"""Opens a text file, which may be gzipped, and detects its Unicode encoding."""

import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import pyarrow

from core.data.limits import FREE_EXPANSION_BYTES, MAX_EXPANSION, MAX_ROW_BYTES
from core.data.problems import RowProblem

Record = dict[str, Any]
GZIP_MAGIC = b"\x1f\x8b"
TOO_LARGE = f"the row is over the limit of {MAX_ROW_BYTES >> 20} MiB. Give large images as paths."


class _Unzipping(io.RawIOBase):
    def __init__(self, compressed: IO[bytes]) -> None:
        self._compressed = compressed
        self._unzipped = pyarrow.CompressedInputStream(compressed, "gzip")
        self._unzipped_bytes = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if self._unzipped_bytes > FREE_EXPANSION_BYTES + MAX_EXPANSION * self._compressed.tell():
            raise RowProblem(None, f"it unzips to over {MAX_EXPANSION} times its size. If that is expected, gunzip it.")
        try:
            count: int = self._unzipped.readinto(buffer)
        except OSError as error:  # an error with no errno is pyarrow's, and means corrupt data
            raise error if error.errno else EOFError(error) from None
        self._unzipped_bytes += count
        return count


@contextmanager
def open_text(path: Path, newline: str | None = None) -> Iterator[IO[str]]:
    with path.open("rb") as file:
        binary: Any = io.BufferedReader(_Unzipping(file), 1 << 20) if file.peek(2)[:2] == GZIP_MAGIC else file
        encoding = json.detect_encoding(binary.peek(4)[:4])
        # Undecodable bytes become lone surrogates, so that only the row that contains them is rejected.
        errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
        yield io.TextIOWrapper(binary, encoding, errors, newline)


def bounded_lines(file: IO[str]) -> Iterator[str]:
    while line := file.readline(MAX_ROW_BYTES + 1):
        if len(line) > MAX_ROW_BYTES:
            raise RowProblem(None, TOO_LARGE)
        yield line
