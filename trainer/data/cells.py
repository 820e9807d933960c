"""Reads one record's cells as text, ids and labels, by our names for its columns."""

import reprlib
from dataclasses import dataclass
from typing import Any

from trainer.data.files import Record, RowProblem

YES_OR_NO = {"yes": True, "true": True, "1": True, "no": False, "false": False, "0": False}


@dataclass(frozen=True)
class Cells:
    record: Record
    columns: dict[str, str]
    """Our name, then the file's."""

    def value(self, name: str) -> Any:
        return self.record.get(self.columns[name]) if name in self.columns else None

    def problem(self, name: str, expected: str, advice: str = "") -> RowProblem:
        value = self.value(name)
        found = "nothing" if value is None else reprlib.repr(value)
        return RowProblem(self.columns.get(name, name), f"expected {expected}, found {found}. {advice}".strip())

    def text(self, name: str) -> str:
        value = self.value(name)
        if not isinstance(value, str):
            advice = "Lists of messages are not read: give the text itself." if isinstance(value, list) else ""
            raise self.problem(name, "text", advice)
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise self.problem(name, "Unicode text", "Save the file as UTF-8.") from error
        return value

    def integer(self, name: str, allowed: range, advice: str = "") -> int:
        value = self.value(name)
        try:
            number = None if isinstance(value, bool) else float(value)
        except (TypeError, ValueError, OverflowError):
            number = None
        if number is None or number not in allowed:
            low, high = allowed[0], allowed[-1]
            raise self.problem(name, f"{low} or {high}" if len(allowed) == 2 else f"{low} to {high}", advice)
        return int(number)

    def yes_or_no(self, name: str) -> bool:
        word = str(self.value(name)).strip().lower().removesuffix(".0")
        if word not in YES_OR_NO:
            raise self.problem(name, "yes or no")
        return YES_OR_NO[word]
