"""Reads one record's fields as text, lists, numbers and labels."""

import re
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from core.layouts.sources import LabelTables, Source, Table
from core.rows.problems import MAX_TEXT_CHARACTERS, Hint, RowProblem
from core.rows.values import GROUPED_BY_COMMA, as_number, as_yes_or_no, is_blank, label_key, parse_literal
from core.tables.text import Record

SERIALIZED_MESSAGES = re.compile(r"""\s*(\[\s*\{\s*["'](role|content|from)["']\s*:|\{\s*["']from["']\s*:\s*["']gpt)""")
OTHER_NUMBERS = "any other number"
MAX_LABELS_LISTED = 8
VERDICT = re.compile(r"winner|safer|safety|is_\w*safe|\w+_harmless_rate|best_index")
"""The fields that take one of a few labels."""
GRADES = ("rating", "rank", "cost", "scores", "ratings", "ranks", "costs")
TOP_OF_A_SCALE = 5
"""A stray number up to this suggests that the labels are on another scale. A larger one is likelier a slip."""


@dataclass(slots=True)
class Cells:
    record: Record
    fields: Mapping[str, Source]
    has_only_text: bool = False
    """Whether every cell is a string, as in CSV, so that a list has to be parsed from text."""
    _computed: dict[str, Any] = field(default_factory=dict, init=False)

    def value(self, name: str) -> Any:
        if (source := self.fields.get(name)) is None:
            return None
        if source.is_column and source.tables is None:
            return source.read(self.record)
        if name not in self._computed:
            found = source.read(self.record)
            if source.tables and isinstance(labels := parse_literal(found), list):
                found = [self._meaning(name, each, source.tables) for each in labels]
            elif source.tables:
                found = self._meaning(name, found, source.tables)
            self._computed[name] = found
        return self._computed[name]

    def as_written(self, name: str) -> Any:
        """Returns a label before any table translates it."""
        return self.fields[name].read(self.record) if name in self.fields else None

    def column(self, *names: str | None) -> str | None:
        """Returns the file's name for the first of these fields that it has."""
        return next((self.fields[name].shown for name in names if name and name in self.fields), None)

    def is_given(self, name: str) -> bool:
        return name in self.fields and not is_blank(self.value(name))

    def problem(
        self, name: str, expected: str, advice: str = "", part: object = ..., *, doubts_column: bool = False
    ) -> RowProblem:
        """`doubts_column` says that the cell's shape suggests that the field is read from the wrong column."""
        value = self.as_written(name) if part is ... else part
        found = "nothing" if value is None else reprlib.repr(value)
        problem = self.broken(name, f"expected {expected}, found {found}. {advice}".strip(), fault="unexpected_value")
        if isinstance(value, list | dict) or doubts_column:
            problem.suspect = "columns"
        elif VERDICT.fullmatch(name) or name in GRADES:
            problem.field = name
            if VERDICT.fullmatch(name) and not is_blank(value):
                is_on_a_scale = (number := as_number(value)) is not None and abs(number) <= TOP_OF_A_SCALE
                problem.suspect = "scale" if is_on_a_scale and not self._has_own_table(name) else "label"
        return problem

    def _has_own_table(self, name: str) -> bool:
        tables = self.fields[name].tables if name in self.fields else None
        return tables is not None and tables.own is not None

    def broken(self, name: str, message: str, *hints: Hint, fault: str) -> RowProblem:
        return RowProblem(self.column(name) or name, message, hints=hints, fault=fault)

    def text(self, name: str, part: object = ...) -> str:
        value = self.value(name) if part is ... else part
        if not isinstance(value, str):
            advice = "Put it in quotes." if isinstance(value, int | float) else ""
            raise self.problem(name, "text", advice, value, doubts_column=value is None)
        if len(value) > MAX_TEXT_CHARACTERS:
            raise self.broken(
                name, f"the text is over the limit of {MAX_TEXT_CHARACTERS:,} characters.", fault="text_too_long"
            )
        try:
            value.encode()
        except UnicodeEncodeError as error:
            raise self.problem(name, "Unicode text", "Save the file as UTF-8.", value) from error
        return value

    def text_or_messages(self, name: str) -> Any:
        value = self.value(name)
        return parse_literal(value) if self.has_only_text and is_serialized(value) else value

    def items(self, name: str) -> list[Any]:
        value = parse_literal(self.value(name))
        if not isinstance(value, list) or not value:
            advice = 'In a table, write it as JSON: ["a", "b"].' if self.has_only_text else ""
            raise self.problem(name, "a list", advice, doubts_column=True)
        return value

    def number(self, name: str, part: object = ...) -> float:
        value = self.value(name) if part is ... else part
        if (number := as_number(value)) is None:
            if name in GRADES and (flag := as_yes_or_no(value)) is not None:
                return float(flag)
            advice = ""
            if isinstance(value, str) and GROUPED_BY_COMMA.fullmatch(value.strip()):
                advice = "The comma could mark thousands or decimals. Write it as 1500 or 1.5."
            elif isinstance(value, str) and any(map(str.isdecimal, value)) and value[0] != "#":  # not #DIV/0!
                advice = "Write it like -1500.5, with no unit, brackets or mark for thousands."
            raise self.problem(name, "a number", advice, value)
        return number

    def integer(self, name: str, allowed: range) -> int:
        number = as_number(self.value(name))
        if number is None or number not in allowed:
            raise self.problem(name, f"{allowed[0]} to {allowed[-1]}")
        return int(number)

    def yes_or_no(self, name: str, part: object = ...) -> bool:
        value = self.value(name) if part is ... else part
        if (answer := as_yes_or_no(value)) is None:
            raise self.problem(name, "yes or no", part=value)
        return answer

    def _meaning(self, name: str, label: Any, tables: LabelTables) -> Any:
        if is_blank(label):
            return None
        if tables.own is not None:
            if label_key(label) not in tables.own:
                raise self.problem(name, choices(tables.own), "data.values must list every label.", label)
            if (label := tables.own[label_key(label)]) is None:
                return None
        table = tables.of_layout or {}
        if (key := label_key(label)) in table:
            return table[key]
        if OTHER_NUMBERS in table and as_number(label) is not None:
            return table[OTHER_NUMBERS]
        if tables.is_closed:
            raise self.problem(name, choices(table), tables.hint, label)
        return label


def is_serialized(value: Any) -> bool:
    return isinstance(value, str) and bool(SERIALIZED_MESSAGES.match(value))


def choices(table: Table) -> str:
    """Lists a table's labels. Of a long one, only the first for each meaning."""
    labels = list(table)
    if len(labels) > MAX_LABELS_LISTED:
        labels = list({meaning: label for label, meaning in reversed(list(table.items()))}.values())
        labels.sort(key=list(table).index)
    return " or ".join(filter(None, [", ".join(labels[:-1]), *labels[-1:]]))
