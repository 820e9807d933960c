"""Reads one record's cells as text, lists, ids and labels. Cells are looked up by our column names."""

import ast
import io
import json
import math
import re
import reprlib
import tokenize
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from core.data.formats.text import Record
from core.data.limits import MAX_TEXT_CHARACTERS
from core.data.problems import RowProblem

YES_OR_NO = dict.fromkeys(("yes", "y", "true", "t", "1"), True) | dict.fromkeys(("no", "n", "false", "f", "0"), False)
SERIALIZED_MESSAGES = re.compile(r"""\s*(\[\s*\{\s*["'](role|content|from)["']\s*:|\{\s*["']from["']\s*:\s*["']gpt)""")
# "1,500" is 1.5 in one country and 1500 in another, so that form is rejected.
DECIMAL_COMMA = re.compile(r"[+-]?\d+,(\d{1,2}|\d{4,})|[+-]?0,\d+")


@dataclass(frozen=True)
class Cells:
    record: Record
    columns: dict[str, str]
    """Maps our name for a column to the file's."""
    has_only_text: bool = False
    """Whether every cell is a string, as in CSV, so that a list has to be parsed from text."""

    def value(self, name: str) -> Any:
        return self.record.get(self.columns[name]) if name in self.columns else None

    def is_given(self, name: str) -> bool:
        value = self.value(name)
        is_nan = isinstance(value, float) and math.isnan(value)  # pandas writes a missing value as NaN
        return not (is_nan or value is None or value == [] or (isinstance(value, str) and not value.strip()))

    def problem(self, name: str, expected: str, advice: str = "", part: object = ...) -> RowProblem:
        value = self.value(name) if part is ... else part
        found = "nothing" if value is None else reprlib.repr(value)
        return self.fault(name, f"expected {expected}, found {found}. {advice}".strip())

    def fault(self, name: str, message: str) -> RowProblem:
        return RowProblem(self.columns.get(name, name), message)

    def text(self, name: str, part: object = ...) -> str:
        value = self.value(name) if part is ... else part
        if not isinstance(value, str):
            raise self.problem(name, "text", "Put it in quotes." if isinstance(value, int | float) else "", value)
        if len(value) > MAX_TEXT_CHARACTERS:
            raise self.fault(name, f"the text is over the limit of {MAX_TEXT_CHARACTERS:,} characters.")
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise self.problem(name, "Unicode text", "Save the file as UTF-8.", value) from error
        return value

    def text_or_messages(self, name: str) -> Any:
        value = self.value(name)
        return parse_literal(value) if self.has_only_text and SERIALIZED_MESSAGES.match(value or "") else value

    def items(self, name: str) -> list[Any]:
        value = parse_literal(self.value(name))
        if not isinstance(value, list) or not value:
            raise self.problem(
                name, "a list", 'In a table, write it as JSON: ["a", "b"].' if self.has_only_text else ""
            )
        return value

    def number(self, name: str, part: object = ...) -> float:
        value = self.value(name) if part is ... else part
        if (number := as_number(value)) is None:
            raise self.problem(name, "a number", part=value)
        return number

    def integer(self, name: str, allowed: range, advice: str = "") -> int:
        number = as_number(self.value(name))
        if number is None or number not in allowed:
            low, high = allowed[0], allowed[-1]
            raise self.problem(name, f"{low} or {high}" if len(allowed) == 2 else f"{low} to {high}", advice)
        return int(number)

    def yes_or_no(self, name: str, part: object = ...) -> bool:
        value = self.value(name) if part is ... else part
        word = f"{number:g}" if (number := as_number(value)) is not None else str(value).strip().lower()
        if word not in YES_OR_NO:
            raise self.problem(name, "yes or no", part=value)
        return YES_OR_NO[word]


def as_number(value: Any) -> float | None:
    if isinstance(value, str):
        value = value.strip().replace("\N{MINUS SIGN}", "-")
        value = value.replace(",", ".") if DECIMAL_COMMA.fullmatch(value) else value
    with suppress(TypeError, ValueError, OverflowError):
        if not isinstance(value, bool) and math.isfinite(number := float(value)):
            return number + 0.0  # turns -0.0 into 0.0, because the two would hash differently
    return None


def parse_literal(value: Any) -> Any:
    """Parses a list or object that a text cell holds as JSON or a Python literal. Returns other values unchanged."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for parse in (json.loads, _python_literal):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(value.strip())
    return value


def _python_literal(text: str) -> Any:
    tree = ast.parse(text, mode="eval")
    # NumPy prints ['a' 'b'] with no comma, which Python would read as the single string 'ab'.
    kinds = [token.type for token in tokenize.generate_tokens(io.StringIO(text).readline) if token.type != tokenize.NL]
    if (tokenize.STRING, tokenize.STRING) in pairwise(kinds):
        raise ValueError("the items have no commas between them")
    return ast.literal_eval(tree)
