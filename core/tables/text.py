"""Opens a text file, which may be compressed, detects its Unicode encoding, and splits it into lines."""

import bz2
import gzip
import io
import json
import lzma
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from core.rows.problems import FREE_EXPANSION_BYTES, MAX_EXPANSION, MAX_ROW_BYTES, MAX_XZ_MEMORY, RowProblem

# Unpacks gzip, zstd, bzip2 and xz. The compression is detected from the first bytes, not the name.


class _Streams:
    """Reads streams in a row. `bz2.open` and `lzma.open` take a damaged later stream for the end of the file."""

    def __init__(self, compressed: IO[bytes], start: Callable[[], bz2.BZ2Decompressor | lzma.LZMADecompressor]) -> None:
        self._compressed, self._start, self._stream = compressed, start, start()

    def read(self, size: int) -> bytes:
        while True:
            more = b""
            if self._stream.eof:
                more = self._stream.unused_data
                while not (more := more.lstrip(b"\0")):  # the padding that may follow a stream
                    if not (more := self._compressed.read(1 << 16)):
                        return b""
                self._stream = self._start()
            elif self._stream.needs_input and not (more := self._compressed.read(1 << 16)):
                raise EOFError("it ends in the middle of a stream")
            if unpacked := self._stream.decompress(more, size):
                return unpacked


def _zstd(compressed: IO[bytes]) -> Any:
    import pyarrow

    return pyarrow.CompressedInputStream(compressed, "zstd")


UNPACKERS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    # Not pyarrow's stream, which refuses the zero padding that gzip allows at the end of a file.
    rb"\x1f\x8b": lambda compressed: gzip.GzipFile(fileobj=compressed),
    # pzstd starts with a frame that is to be skipped.
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": _zstd,
    rb"BZh[1-9](1AY&SY|\x17rE8P\x90)": lambda compressed: _Streams(compressed, bz2.BZ2Decompressor),
    rb"\xfd7zXZ\x00": lambda compressed: _Streams(compressed, lambda: lzma.LZMADecompressor(memlimit=MAX_XZ_MEMORY)),
}


class _Bounded(io.RawIOBase):
    def __init__(self, compressed: IO[bytes], unpacking: Any) -> None:
        self._compressed, self._unpacking, self._size = compressed, unpacking, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if self._size > FREE_EXPANSION_BYTES + MAX_EXPANSION * self._compressed.tell():
            raise RowProblem(
                None,
                f"it unzips to over {MAX_EXPANSION} times its size. If that is expected, unzip it.",
                fault="unzips_too_large",
            )
        try:
            unpacked = self._unpacking.read(len(buffer))
        except (OSError, lzma.LZMAError) as error:
            if getattr(error, "errno", None):  # the disk's fault, not the content's
                raise
            if "memory" in str(error).lower():
                raise RowProblem(
                    None, "it was compressed with too large a window. Unzip it first.", fault="compression_window"
                ) from error
            raise EOFError(error) from error
        buffer[: len(unpacked)] = unpacked
        self._size += len(unpacked)
        return len(unpacked)


def decompressed(file: io.BufferedReader) -> io.BufferedReader:
    start = file.peek(10)
    for magic, unpacker in UNPACKERS.items():
        if re.match(magic, start):
            return io.BufferedReader(_Bounded(file, unpacker(file)), 1 << 20)
    return file


Record = dict[str, Any]
BLOCK = 1 << 20
FENCE = re.compile(r"`{3,}\w*")
"""What Markdown puts above and below a file's text."""
TOO_LARGE = f"the row is over the limit of {MAX_ROW_BYTES >> 20} MiB. Give large images as paths."
# The same characters as \s, which is several times slower to match than a list of them.
WHITESPACE = "".join(filter(str.isspace, map(chr, range(0x3001))))


@contextmanager
def open_text(path: Path, newline: str | None = None) -> Iterator[IO[str]]:
    with path.open("rb") as file:
        binary = decompressed(file)
        encoding = json.detect_encoding(binary.peek(4)[:4])
        # Undecodable bytes become lone surrogates, so that only the row that contains them is rejected.
        errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
        yield io.TextIOWrapper(binary, encoding, errors, newline)


def blocks_of(file: IO[str]) -> Iterator[str]:
    """Yields the text in blocks of whole lines. A line that is cut is over the limit, and `lines_of` refuses it."""
    while block := file.read(BLOCK):
        yield block + file.readline(MAX_ROW_BYTES + 1)


def lines_of(blocks: Iterable[str], fillers: str) -> Iterator[tuple[str, bool]]:
    """Yields each line, and whether it is blank: it has only whitespace and `fillers`.

    A run of blank lines comes as one piece, since a small compressed file can hold a billion of them.
    """
    blank = WHITESPACE + fillers
    blank_run = re.compile(rf"[{re.escape(blank)}]*(?:[\r\n]|\Z)").match
    for block in blocks:
        at, feed, size = 0, -1, len(block)
        while at < size:
            if block[at] in blank and (run := blank_run(block, at)):
                line, is_blank = run[0], True
            else:
                if feed < at and (feed := block.find("\n", at)) < 0:
                    feed = size
                bare_return = block.find("\r", at, feed - 1)
                line, is_blank = block[at : (feed if bare_return < 0 else bare_return) + 1], False
            if len(line) > MAX_ROW_BYTES and not (is_blank and line.endswith(("\r", "\n"))):
                raise RowProblem(None, TOO_LARGE, fault="row_too_large")
            at += len(line)
            yield line, is_blank


def count_lines(text: str) -> int:
    return text.count("\n") + (text.count("\r") - text.count("\r\n") if "\r" in text else 0)
