"""Chooses the format of a command's rows by the name that `--out` gives, and writes them in it."""

import bz2
import gzip
import lzma
import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import chain, repeat
from pathlib import Path
from typing import IO, Any, Self

from core.base.errors import BadInput
from core.data.files import EXCEL
from core.data.formats.text import Record
from harness.scoring.csv_writer import write_table
from harness.scoring.json_values import as_json, json_text

Write = Callable[[Record], object]
DELIMITERS = {".csv": ",", ".tsv": "\t"}
NOT_WRITTEN = (
    *(*EXCEL, ".xlsb", ".ods", ".numbers", ".arrow", ".feather", ".ipc", ".orc", ".avro", ".pq", ".tab", ".psv"),
    *(".html", ".htm", ".xml", ".yaml", ".yml", ".toml", ".md", ".tex", ".pdf", ".docx", ".svg", ".png", ".jpg"),
    *(".db", ".sqlite", ".sqlite3", ".duckdb", ".sql", ".h5", ".hdf5", ".mat", ".rds", ".dta", ".sav", ".msgpack"),
    *(".pkl", ".pickle", ".npy", ".npz", ".pt", ".pth", ".safetensors", ".tfrecord"),
    *(".zip", ".tar", ".tgz", ".7z", ".rar", ".lz4", ".lzma", ".br", ".snappy", ".gzip", ".bzip2"),
)
"""Suffixes that promise some other format. Any that is unknown gets JSON Lines."""


def _zstd(file: IO[bytes]) -> Any:
    import pyarrow

    return pyarrow.CompressedOutputStream(file, "zstd")


COMPRESSORS: dict[str, Callable[[IO[bytes]], AbstractContextManager[Any]]] = {
    # With no name and no time in its header, so that the same rows give the same bytes.
    ".gz": lambda file: gzip.GzipFile("", "wb", 6, file, mtime=0),
    ".zst": _zstd,
    ".zstd": _zstd,
    ".bz2": partial(bz2.BZ2File, mode="wb"),
    ".xz": partial(lzma.LZMAFile, mode="wb"),
}


@dataclass(frozen=True)
class RowFormat:
    suffix: str
    compression: str | None = None

    @classmethod
    def of(cls, path: Path) -> Self:
        name = Path(path.name.lower())
        found = cls(Path(name.stem).suffix, name.suffix) if name.suffix in COMPRESSORS else cls(name.suffix)
        if found.suffix in (*NOT_WRITTEN, *COMPRESSORS) or (found.suffix == ".parquet" and found.compression):
            raise BadInput(
                f"--out {path}: rows are not written as {found.suffix}{found.compression or ''}.",
                "Name a .jsonl, .json, .csv, .tsv or .parquet file. All but Parquet may end in .gz, .zst, .bz2 or .xz.",
            )
        return found

    @contextmanager
    def writer(self, file: IO[bytes], scratch: Path) -> Iterator[Write]:
        """A table's columns depend on all its rows, so those wait in a file in `scratch` until the last has come."""
        with COMPRESSORS[self.compression](file) if self.compression else nullcontext(file) as stream:
            if self.suffix == ".json":
                separators = chain(["\n"], repeat(",\n"))
                stream.write(b"[")
                yield lambda record: stream.write(f"{next(separators)}{json_text(as_json(record))}".encode())
                stream.write(b"\n]\n")
                return
            if self.suffix not in (*DELIMITERS, ".parquet"):
                yield lambda record: stream.write(f"{json_text(as_json(record))}\n".encode())
                return
            with tempfile.TemporaryFile(dir=scratch) as spool:
                yield lambda record: pickle.dump(record, spool)
                if self.suffix in DELIMITERS:
                    write_table(lambda: unpickled(spool), DELIMITERS[self.suffix], stream)
                else:
                    from harness.scoring.parquet_writer import write_parquet

                    write_parquet(lambda: unpickled(spool), stream)


def unpickled(file: IO[bytes]) -> Iterable[Any]:
    """Yields all that this process pickled into a private file. Pickle keeps the bytes and dates that JSON lacks."""
    size = file.seek(0, 2)
    file.seek(0)
    while file.tell() < size:
        yield pickle.load(file)
