"""Opens a text file, which may be gzipped, and detects its Unicode encoding."""

import gzip
import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from core.data.limits import FREE_EXPANSION_BYTES, MAX_EXPANSION, MAX_ROW_BYTES
from core.data.problems import RowProblem

Record = dict[str, Any]
GZIP_MAGIC = b"\x1f\x8b"
TOO_LARGE = f"the row is over the limit of {MAX_ROW_BYTES >> 20} MiB. Give large images as paths."


class _Unzipping(io.RawIOBase):
    def __init__(self, compressed: IO[bytes]) -> None:
        self._compressed = compressed
        # Not pyarrow's stream, which refuses the zero padding that gzip allows at the end of a file.
        self._unzipped = gzip.GzipFile(fileobj=compressed)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if self._unzipped.tell() > FREE_EXPANSION_BYTES + MAX_EXPANSION * self._compressed.tell():
            raise RowProblem(None, f"it unzips to over {MAX_EXPANSION} times its size. If that is expected, gunzip it.")
        return self._unzipped.readinto(buffer)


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
