"""What can be wrong with a row."""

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
    """A broken row stops the run, one with a cause in DROPPED is left out, and the rest are warnings."""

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
        # A lone surrogate stands for a byte that could not be decoded, and cannot be written again.
        column, message = (text and text.encode(errors="replace").decode() for text in (self.column, str(self)))
        return Problem(file=file, row=number, column=column, message=message or "")


class ColumnsProblem(RowProblem):
    """The columns are at fault, and not what is in them, so every other row is likely to be too."""


class UnusableFile(BadInput):
    """No row of the file can be read, or none after this one."""

    def __init__(self, found: Problem) -> None:
        super().__init__(str(found))
        self.found = found
