"""The limits on data, the problems that can be found in a row, and the exceptions that report them.

Reference: layouts > Limits

- A JSON or CSV row: {MAX_ROW_BYTES}, and {MAX_NESTING} levels of nesting.
- One text: {MAX_TEXT_CHARACTERS} characters.
- A row: 1,024 responses, and {MAX_IMAGES} images.
- An image: {MAX_IMAGE_BYTES}, {MAX_PIXELS} pixels, and an aspect ratio of {MAX_ASPECT}.
- A Parquet row group, uncompressed: 256 MiB per row.
- A compressed file or a workbook, uncompressed: {FREE_EXPANSION_BYTES}, plus {MAX_EXPANSION} times its compressed size.
- The memory to unpack an xz file: {MAX_XZ_MEMORY}.
- A workbook, uncompressed: {MAX_WORKBOOK_BYTES}. A sheet is loaded whole, and may have {MAX_SHEET_CELLS} cells from A1
  to its last value.
- Loading an `.xls` file: {MAX_WORKBOOK_MEMORY} and {MAX_WORKBOOK_SECONDS} s.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from pydantic import BaseModel, Field

from core.base.documents import OmittedIfNone
from core.base.errors import BadInput
from core.recipe.data_sections import MAIN

# Size limits on input data. Each is well above real use, and keeps a bad file from exhausting the host.
MAX_ROW_BYTES = 64 << 20
MAX_TEXT_CHARACTERS = 4_000_000
MAX_NESTING = 32
MAX_IMAGES = 64
MAX_IMAGE_BYTES = 256 << 20
MAX_PIXELS = 120_000_000
MAX_ASPECT = 200
"""Processors scale up an image's short side, so a very thin image would grow to gigabytes."""
MAX_EXPANSION = 200
"""A compressed file may decompress to this many times its size, plus FREE_EXPANSION_BYTES."""
FREE_EXPANSION_BYTES = 32 << 20
MAX_XZ_MEMORY = 256 << 20
"""An xz file says how much memory to unpack it with. `xz -9` needs 65 MiB."""
MAX_WORKBOOK_BYTES = 512 << 20
"""An Excel workbook's size once unzipped. Unlike the other formats, a sheet is loaded whole."""
MAX_SHEET_CELLS = 20_000_000
"""The rectangle from A1 to a sheet's last row and column with a value. Even its empty cells take 32 bytes each."""
MAX_WORKBOOK_MEMORY = 2 << 30
MAX_WORKBOOK_SECONDS = 60

Cause = Literal[
    "broken",
    "identical",
    "tied",
    "too_long",
    "unlabelled",
    "unpaired",
    "outranked",
    "empty",
    "contradiction",
    "duplicate",
    "reversed",
    "shared_prompt",
    "shared_image",
    "serialized",
    "dropped_text",
]
"""Reference: layouts > Problems in rows

`train` runs the checks of `check`. All the counts are printed, and recorded in the receipt, by these causes.

A `broken` row stops the run with exit 2, unless you set `data.bad_rows=skip`. It has a bad cell, a label out of range,
an empty prompt or an unreadable image, or the chat template rejects it.

These rows are dropped:

- `identical`: the responses are the same, or become so after tokenizing or truncation.
- `too_long`: it is longer than `data.max_length`, the model's context or, on `transformers-4.48`, its sliding window.
  See `data.too_long`.
- `tied`: unless `loss.ties=train`.
- `unlabelled`: it has no label yet.
- `unpaired`: a rated response has no other to compare.
- `outranked`: in SFT, its labels [reject the response](#what-sft-learns).

These are kept, with a warning:

- `empty`: a response is empty.
- `contradiction`: its labels contradict each other.
- `duplicate`, `reversed`: it repeats an earlier row, with the same ranking or with another.
- `shared_prompt`, `shared_image`: the training data also has this text-only held-out row's prompt, or this held-out
  image.
- `serialized`: a response looks like JSON, and is read as text.
- `dropped_text`: the chat template drops text of a trained turn.

If more than a tenth of a split would be dropped as too long or identical, the run stops until you set `data.too_long`
to `drop` or `truncate`. If more than a tenth are ties in align-anything or a list, where a misread label looks like a
tie, it stops until you set `loss.ties`.
"""
DROPPED: tuple[Cause, ...] = ("identical", "tied", "too_long", "unlabelled", "unpaired", "outranked")


class Hint(NamedTuple):
    """Settings that may cure a problem. `harness/data/hints.py` prints "WHEN, set SETTINGS" if they load the file."""

    when: str
    """Such as "To keep only the rows whose label is true". It may be joined to another, so it names its column."""
    settings: str
    """Overrides, quoted for a shell and separated by spaces."""
    is_rival: bool = False
    """Whether it is one of several readings of which side won. Such a hint is never printed alone."""
    tried_as: str = ""
    """Where `settings` has a placeholder for the user to fill: the same, filled in."""
    is_contradicted: bool = False
    """Whether it only gets past scores that contradict the preference, which shows a reading to be wrong."""


Suspect = Literal["columns", "label", "scale"]
"""What a broken row casts doubt on: which column is which, what a label means, or also what the other rows' mean."""


class Problem(BaseModel, frozen=True):
    """A problem in one row. `broken` stops the run, causes in DROPPED drop the row, and the rest are warnings."""

    file: str
    row: int
    column: str | None = None
    message: str
    cause: Cause = "broken"
    fault: OmittedIfNone[str] = None
    """For a broken row: what broke it, such as `not_json`. An error about the row has this as its cause."""
    sheet_row: OmittedIfNone[int] = None
    """For a workbook: the row's number as a spreadsheet program shows it."""
    hints: tuple[Hint, ...] = Field(default=(), exclude_if=lambda hints: not hints)
    """They have not been tried, so they are no part of the message."""
    suspect: OmittedIfNone[Suspect] = None
    field: OmittedIfNone[str] = None
    """The field whose label is suspect."""

    def __str__(self) -> str:
        column = f", column {self.column}" if self.column else ""
        in_sheet = f" (sheet row {self.sheet_row})" if self.sheet_row else ""
        return f"{self.file}, row {self.row}{column}: {self.message}{in_sheet}"


class RowProblem(Exception):
    """Something wrong with one row; the other rows can still be read."""

    def __init__(
        self,
        column: str | None,
        problem: str,
        cause: Cause = "broken",
        *,
        fault: str | None = None,
        hints: Sequence[Hint] = (),
        suspect: Suspect | None = None,
        field: str | None = None,
    ) -> None:
        super().__init__(problem)
        self.column, self.cause, self.hints, self.suspect, self.field = column, cause, hints, suspect, field
        self.fault = fault

    def at(self, file: str, number: int) -> Problem:
        # Undecodable bytes were read as lone surrogates, which cannot be encoded, so replace them.
        column, message = (text and text.encode(errors="replace").decode() for text in (self.column, str(self)))
        return Problem(
            file=file,
            row=number,
            column=column,
            message=message or "",
            cause=self.cause,
            fault=self.fault,
            hints=tuple(each for each in self.hints if (each.when + each.settings).isprintable()),
            suspect=self.suspect,
            field=self.field,
        )


class ColumnsProblem(RowProblem):
    """A problem with the set of columns and not their contents, so it probably affects every row."""


class NoLayout(ColumnsProblem):
    """The columns fit no layout for the purpose, or several."""

    def __init__(self, problem: str, hints: Sequence[Hint] = ()) -> None:
        super().__init__(None, problem, fault="no_layout", hints=hints, suspect="columns")


class BadData(BadInput):
    """A problem with a whole data set. Its hints are tried on the first rows and on `rows`, by file and number.

    `field` is one whose labels need a table.
    """

    data_set = MAIN

    def __init__(
        self,
        problem: str,
        hint: str = "",
        *,
        cause: str,
        hints: Sequence[Hint] = (),
        rows: Sequence[tuple[str, int]] = (),
        field: str | None = None,
    ) -> None:
        super().__init__(problem, hint, cause=cause)
        self.hints, self.rows, self.field = hints, rows, field


class UnusableFile(BadData):
    """The file cannot be read at all, or not past this row."""

    def __init__(self, found: Problem) -> None:
        rows = [(found.file, found.row)]
        super().__init__(str(found), cause=found.fault or found.cause, hints=found.hints, rows=rows, field=found.field)
        self.found = found
