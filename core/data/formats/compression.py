"""Unpacks gzip, zstd, bzip2 and xz. The compression is detected from the first bytes, not the name."""

import bz2
import gzip
import io
import lzma
import re
from collections.abc import Callable
from typing import IO, Any

from core.data.limits import FREE_EXPANSION_BYTES, MAX_EXPANSION, MAX_XZ_MEMORY
from core.data.problems import RowProblem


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
            raise RowProblem(None, f"it unzips to over {MAX_EXPANSION} times its size. If that is expected, unzip it.")
        try:
            unpacked = self._unpacking.read(len(buffer))
        except (OSError, lzma.LZMAError) as error:
            if getattr(error, "errno", None):  # the disk's fault, not the content's
                raise
            if "memory" in str(error).lower():
                raise RowProblem(None, "it was compressed with too large a window. Unzip it first.") from error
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
