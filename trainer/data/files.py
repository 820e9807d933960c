"""Reads records from Parquet and JSON Lines files, a few at a time."""

import codecs
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer.errors import BadInput

Record = dict[str, Any]
SUFFIXES = (".parquet", ".jsonl", ".ndjson")


class RowProblem(Exception):
    """Something wrong with one row; the other rows can still be read."""

    def __init__(self, column: str | None, problem: str) -> None:
        super().__init__(problem)
        self.column = column

    def at(self, file: str, number: int) -> str:
        column = f", column {self.column}" if self.column else ""
        return f"{file}, row {number}{column}: {self}"


@dataclass(frozen=True)
class DataFile:
    name: str
    path: Path
    """As the user or the hub cache names it. Pictures are found beside this, not beside a link's target."""

    def records(self) -> Iterator[Record | RowProblem]:
        suffix = self.path.suffix.lower()
        if suffix not in SUFFIXES:
            raise BadInput(
                f"{self.path} is in a format that Scorewright does not read.",
                "Save it as Parquet (.parquet) or JSON Lines (.jsonl).",
            )
        try:
            yield from _parquet_records(self.path) if suffix == ".parquet" else _json_records(self.path)
        except OSError as error:
            cause = str(error.strerror or error).rstrip(".")
            raise BadInput(
                f"{self.path} cannot be read: {cause}.", "Check its permissions, or copy it again."
            ) from error


def _parquet_records(path: Path) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            for batch in file.iter_batches(batch_size=32, use_threads=False):
                yield from batch.to_pylist()
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        raise BadInput(
            f"{path} is not a whole Parquet file: {error}",
            "Copy or download it again. If it is a Git LFS pointer, run `git lfs pull`.",
        ) from error


def _json_records(path: Path) -> Iterator[Record | RowProblem]:
    with path.open("rb") as file:
        is_utf16 = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    # Undecodable bytes become lone surrogates, which the row that holds them is then refused for.
    encoding, errors = ("utf-16", "surrogatepass") if is_utf16 else ("utf-8-sig", "surrogateescape")
    try:
        with path.open(encoding=encoding, errors=errors) as lines:
            yield from (_json_record(line) for line in lines if line.strip())
    except UnicodeDecodeError as error:
        raise BadInput(f"{path} ends in the middle of a character.", "Copy it again.") from error


def _json_record(line: str) -> Record | RowProblem:
    try:
        record = json.loads(line.lstrip("\ufeff"), object_pairs_hook=_without_repeats)
    except RowProblem as problem:
        return problem
    except (ValueError, RecursionError) as error:
        cause = f"{error.msg} at character {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
        return RowProblem(None, f"not valid JSON ({cause}). JSON Lines holds one whole object on each line.")
    if not isinstance(record, dict):
        return RowProblem(None, "expected a JSON object. JSON Lines holds one object on each line, and no array.")
    return record


def _without_repeats(items: list[tuple[str, Any]]) -> Record:
    record: Record = {}
    for key, value in items:
        if key in record and record[key] != value:
            raise RowProblem(key, "given twice, with different values.")
        record[key] = value
    return record
