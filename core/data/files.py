"""Reads the records of a data file in any supported format."""

import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from core.base.errors import BadInput
from core.data.formats.columnar import columnar_records
from core.data.formats.delimited import delimited_records
from core.data.formats.json_records import json_records
from core.data.formats.text import Record
from core.data.problems import RowProblem, UnusableFile

COLUMNAR, JSON, DELIMITED = (".parquet", ".arrow"), (".jsonl", ".ndjson", ".json"), (".csv", ".tsv")
SUFFIXES = (*COLUMNAR, *JSON, *DELIMITED, *(f"{suffix}.gz" for suffix in (*JSON, *DELIMITED)))
FORMATS = f"{', '.join((*COLUMNAR, *JSON, *DELIMITED))}; text formats may be gzipped"


@dataclass(frozen=True)
class DataFile:
    name: str
    path: Path
    """The path as given, with symlinks unresolved, so that images are looked up next to a link and not its target."""
    fetch: Callable[[str], object] | None = None
    """For a hub data set: downloads a file that this one refers to."""
    moved: Mapping[str, Path] = field(default_factory=dict, compare=False)
    """Where the files are that this one refers to by a path on another host."""

    @property
    def has_only_text(self) -> bool:
        return self._suffix in DELIMITED

    @property
    def _suffix(self) -> str:
        return Path(self.path.name.lower().removesuffix(".gz")).suffix

    def beside(self, relative: str) -> Path:
        """Returns the path of a file that this one refers to, after downloading it if necessary."""
        if relative in self.moved:
            return self.moved[relative]
        if "\\" in relative and not (self.path.parent / relative).exists():  # written on Windows
            relative = relative.replace("\\", "/")
        if self.fetch:
            self.fetch(relative)
        return self.path.parent / relative

    def records(self, known_columns: Collection[str] = ()) -> Iterator[tuple[int, Record | RowProblem]]:
        """Yields each record with its number, from 1. `known_columns` tells a table's header from a title above it."""
        number = 0
        try:
            for number, record in enumerate(self._records(known_columns), start=1):
                yield number, record
        except RowProblem as problem:
            raise UnusableFile(problem.at(self.name, number + 1)) from problem
        except (EOFError, zlib.error, UnicodeError) as error:
            raise BadInput(f"{self.path} is damaged or cut short: {error}.", "Copy it again.") from error
        except OSError as error:
            cause = str(error.strerror or error).rstrip(".")
            hint = "Check its permissions, or copy it again."
            raise BadInput(f"{self.path} cannot be read: {cause}.", hint) from error

    def _records(self, known_columns: Collection[str]) -> Iterator[Record | RowProblem]:
        if not self.path.name.lower().endswith(SUFFIXES):
            raise BadInput(f"{self.path} is in a format that Scorewright does not read.", f"It reads {FORMATS}.")
        if self._suffix in COLUMNAR:
            return columnar_records(self.path, is_parquet=self._suffix == ".parquet")
        return json_records(self.path) if self._suffix in JSON else delimited_records(self.path, known_columns)
