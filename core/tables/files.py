"""Reads the records of a data file in any supported format.

Reference: layouts > File formats

The suffix gives the format. Text files may be compressed as `.gz`, `.zst`, `.bz2` or `.xz`, and encoded in UTF-8,
UTF-16 or UTF-32.
"""

import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from core.base.errors import BadInput
from core.rows.problems import RowProblem, UnusableFile
from core.tables.body import Warn
from core.tables.cell_notes import ExactRecord, restored
from core.tables.columnar import columnar_records
from core.tables.delimited import delimited_records
from core.tables.headers import NOTES
from core.tables.json_records import json_records
from core.tables.sheets import sheet_records
from core.tables.text import Record

COLUMNAR, JSON, DELIMITED = (".parquet", ".arrow"), (".jsonl", ".ndjson", ".json"), (".csv", ".tsv")
EXCEL, COMPRESSED = (".xlsx", ".xlsm", ".xls"), (".gz", ".zst", ".zstd", ".bz2", ".xz")
TEXT = (*JSON, *DELIMITED)
SUFFIXES = (*COLUMNAR, *TEXT, *EXCEL, *(text + compressed for text in TEXT for compressed in COMPRESSED))
FORMATS = f"{', '.join((*COLUMNAR, *TEXT, *EXCEL))}; text formats may be compressed as {', '.join(COMPRESSED)}"


@dataclass(frozen=True)
class DataFile:
    name: str
    path: Path
    """The path as given, with symlinks unresolved, so that images are looked up next to a link and not its target."""
    fetch: Callable[[str], object] | None = None
    """For a hub data set: downloads a file that this one refers to."""
    moved: Mapping[str, Path] = field(default_factory=dict, compare=False)
    """Where the files are that this one refers to by a path on another host."""

    def has_only_text(self, record: Record) -> bool:
        """Whether a record's lists are written as text. A sheet may also hold dates, times and `NoValue`s."""
        return self._suffix in (*DELIMITED, *EXCEL) and not isinstance(record, ExactRecord)

    @cached_property
    def fills_missing_keys(self) -> bool:
        """Whether an object has a null for every key that some other object in its column has."""
        return self._suffix in COLUMNAR

    @cached_property
    def _suffix(self) -> str:
        name = Path(self.path.name.lower())
        return Path(name.stem).suffix if name.suffix in COMPRESSED else name.suffix

    def beside(self, relative: str) -> Path:
        """Returns the path of a file that this one refers to, after downloading it if necessary."""
        if relative in self.moved:
            return self.moved[relative]
        if "\\" in relative and not (self.path.parent / relative).exists():  # written on Windows
            relative = relative.replace("\\", "/")
        if self.fetch:
            self.fetch(relative)
        return self.path.parent / relative

    def records(
        self,
        known_columns: Collection[str] = (),
        *,
        sheet: str | None = None,
        warn: Warn = lambda _: None,
        on_sheet_row: Callable[[int, int], object] = lambda number, sheet_row: None,
    ) -> Iterator[tuple[int, Record | RowProblem]]:
        """Yields each record with its number, from 1. `known_columns` tells a table's header from a title above it.

        `sheet` is data.sheet. `warn` gets notes for the user.
        """

        def warn_of_file(note: str) -> None:
            warn(f"{self.name}, {note}".encode(errors="replace").decode())

        number, reads_notes = 0, self._suffix not in JSON
        try:
            found = self._records(known_columns, sheet, warn_of_file, lambda row: on_sheet_row(number + 1, row))
            for number, record in enumerate(found, start=1):
                if reads_notes and isinstance(record, dict) and NOTES in record:
                    record = restored(record, warn_of_file)
                yield number, record
        except RowProblem as problem:
            raise UnusableFile(problem.at(self.name, number + 1)) from problem
        except (EOFError, zlib.error, UnicodeError) as error:
            raise BadInput(
                f"{self.path} is damaged or cut short: {error}.", "Copy it again.", cause="damaged_file"
            ) from error
        except OSError as error:
            cause = str(error.strerror or error).rstrip(".")
            hint = "Check its permissions, or copy it again."
            raise BadInput(f"{self.path} cannot be read: {cause}.", hint, cause="unreadable") from error

    def _records(
        self, known_columns: Collection[str], sheet: str | None, warn: Warn, on_row: Callable[[int], object]
    ) -> Iterator[Record | RowProblem]:
        if not self.path.name.lower().endswith(SUFFIXES):
            raise BadInput(
                f"{self.path} is in a format that Scorewright does not read.",
                f"It reads {FORMATS}.",
                cause="unknown_format",
            )
        if self._suffix in COLUMNAR:
            return columnar_records(self.path, is_parquet=self._suffix == ".parquet")
        if self._suffix in JSON:
            return json_records(self.path, known_columns)
        if self._suffix in EXCEL:
            return sheet_records(self.path, known_columns, sheet, warn, on_row)
        return delimited_records(self.path, known_columns, self._suffix == ".tsv", warn)
