"""The problems that can be found in a data row, and the exceptions that report them."""

from typing import Literal

from pydantic import BaseModel

from core.base.documents import OmittedIfNone
from core.base.errors import BadInput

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
    "unsafe",
    "serialized",
    "dropped_text",
]
DROPPED: tuple[Cause, ...] = ("identical", "tied", "too_long", "unlabelled", "unpaired", "outranked")


class Problem(BaseModel, frozen=True):
    """A problem in one row. `broken` stops the run, causes in DROPPED drop the row, and the rest are warnings."""

    file: str
    row: int
    column: str | None = None
    message: str
    cause: Cause = "broken"
    sheet_row: OmittedIfNone[int] = None
    """For a workbook: the row's number as a spreadsheet program shows it."""

    def __str__(self) -> str:
        column = f", column {self.column}" if self.column else ""
        in_sheet = f" (sheet row {self.sheet_row})" if self.sheet_row else ""
        return f"{self.file}, row {self.row}{column}: {self.message}{in_sheet}"


class RowProblem(Exception):
    """Something wrong with one row; the other rows can still be read."""

    def __init__(self, column: str | None, problem: str, cause: Cause = "broken") -> None:
        super().__init__(problem)
        self.column, self.cause = column, cause

    def at(self, file: str, number: int) -> Problem:
        # Undecodable bytes were read as lone surrogates, which cannot be encoded, so replace them.
        column, message = (text and text.encode(errors="replace").decode() for text in (self.column, str(self)))
        return Problem(file=file, row=number, column=column, message=message or "", cause=self.cause)


class ColumnsProblem(RowProblem):
    """A problem with the set of columns and not their contents, so it probably affects every row."""


class NoLayout(ColumnsProblem):
    """The columns fit no layout for the purpose, or several."""


class UnusableFile(BadInput):
    """The file cannot be read at all, or not past this row."""

    def __init__(self, found: Problem) -> None:
        super().__init__(str(found))
        self.found = found
