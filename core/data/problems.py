"""The problems that can be found in a data row, and the exceptions that report them."""

from typing import Literal

from pydantic import BaseModel

from core.base.errors import BadInput

Cause = Literal[
    "broken",
    "identical",
    "tied",
    "too_long",
    "empty",
    "contradiction",
    "duplicate",
    "reversed",
    "shared_prompt",
    "shared_image",
]
DROPPED: tuple[Cause, ...] = ("identical", "tied", "too_long")


class Problem(BaseModel, frozen=True):
    """A problem in one row. `broken` stops the run, causes in DROPPED drop the row, and the rest are warnings."""

    file: str
    row: int
    column: str | None = None
    message: str
    cause: Cause = "broken"

    def __str__(self) -> str:
        column = f", column {self.column}" if self.column else ""
        return f"{self.file}, row {self.row}{column}: {self.message}"


class RowProblem(Exception):
    """Something wrong with one row; the other rows can still be read."""

    def __init__(self, column: str | None, problem: str) -> None:
        super().__init__(problem)
        self.column = column

    def at(self, file: str, number: int) -> Problem:
        # Undecodable bytes were read as lone surrogates, which cannot be encoded, so replace them.
        column, message = (text and text.encode(errors="replace").decode() for text in (self.column, str(self)))
        return Problem(file=file, row=number, column=column, message=message or "")


class ColumnsProblem(RowProblem):
    """A problem with the set of columns and not their contents, so it probably affects every row."""


class UnusableFile(BadInput):
    """The file cannot be read at all, or not past this row."""

    def __init__(self, found: Problem) -> None:
        super().__init__(str(found))
        self.found = found
