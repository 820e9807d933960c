"""Reads one record's fields as text, lists, numbers and labels."""

import re
import reprlib
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from core.data.formats.text import Record
from core.data.limits import MAX_TEXT_CHARACTERS
from core.data.problems import RowProblem
from core.data.sources import LabelTables, Source, Table
from core.data.values import as_number, as_yes_or_no, is_blank, label_key, parse_literal

SERIALIZED_MESSAGES = re.compile(r"""\s*(\[\s*\{\s*["'](role|content|from)["']\s*:|\{\s*["']from["']\s*:\s*["']gpt)""")
OTHER_NUMBERS = "any other number"
MAX_LABELS_LISTED = 8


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

    def problem(self, name: str, expected: str, advice: str = "", part: object = ...) -> RowProblem:
        value = self.as_written(name) if part is ... else part
        found = "nothing" if value is None else reprlib.repr(value)
        return self.fault(name, f"expected {expected}, found {found}. {advice}".strip())

    def fault(self, name: str, message: str) -> RowProblem:
        return RowProblem(self.column(name) or name, message)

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
        return parse_literal(value) if self.has_only_text and is_serialized(value) else value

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
                raise self.problem(name, choices(tables.own), "Add it to data.values.", label)
            if (label := tables.own[label_key(label)]) is None:
                return None
        table = tables.of_layout or {}
        if (key := label_key(label)) in table:
            return table[key]
        if OTHER_NUMBERS in table and as_number(label) is not None:
            return table[OTHER_NUMBERS]
        if tables.is_closed:
            raise self.problem(name, choices(table), label_advice(name, label, tables.hint), label)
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


def label_advice(name: str, label: Any, hint: str = "") -> str:
    """Says how to give a label its meaning. It never guesses which response a label stands for."""
    key = f"data.values.{name}"
    if name not in ("winner", "safer"):
        return f"{hint} {key} gives each label its meaning.".strip()
    if as_number(label) in (0, 1, 2) and not hint:
        from_0, from_1 = (shlex.quote(f"{key}={{{first}: a, {first + 1}: b}}") for first in (0, 1))
        return f"The labels could count from 0 or from 1. Set {from_0} or {from_1}."
    table = shlex.quote(f"{key}={{LABEL: a, LABEL: b, LABEL: tie}}")
    return f"{hint} To say what each label means, set {table}. A blank is then a row with no label yet.".strip()
