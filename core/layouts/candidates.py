"""Sorts a file's columns by what their values could be, and proposes tables for their labels."""

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any, Literal

from core.layouts.catalog import built_in_layouts
from core.layouts.mapping import as_field, label_tables, setting
from core.layouts.sources import Table
from core.layouts.verdict_words import kinds_of, words_of
from core.rows.problems import Hint
from core.rows.values import as_number, as_yes_or_no, is_blank, label_key, parse_literal
from core.tables.headers import column_key
from core.tables.text import Record

# Sorts a file's columns, and the keys inside them, by what their values could be.


Content = Literal["text", "messages", "number", "flag", "other"]
MAX_DEPTH, MAX_KEYS = 3, 100
PROSE_CHARACTERS = 12


@dataclass(frozen=True, eq=False)
class Candidate:
    path: str
    """The column's name, or an expression that reaches into it."""
    expression: str
    """The same, as part of a longer expression."""
    name: str
    """The column's name and the keys that lead here."""
    cells: Sequence[Any]
    """A value for each row."""

    @cached_property
    def key(self) -> str:
        return column_key(self.path)

    @cached_property
    def words(self) -> tuple[str, ...]:
        return words_of(self.name)

    @cached_property
    def is_list(self) -> bool:
        given = [each for each in self.cells if not is_blank(each)]
        return bool(given) and all(isinstance(each, list) and not _is_messages(each) for each in given)

    @cached_property
    def values(self) -> list[Any]:
        """What the cells hold, or their lists."""
        cells = [item for each in self.cells if isinstance(each, list) for item in each] if self.is_list else self.cells
        return [each for each in cells if not is_blank(each)]

    @cached_property
    def content(self) -> Content:
        found = set(map(_content_of, self.values))
        if found and found <= {"number", "flag"}:
            return "number" if "number" in found else "flag"
        return "text" if "text" in found and "other" not in found else "messages" if found == {"messages"} else "other"

    @cached_property
    def labels(self) -> set[str]:
        return set(map(label_key, self.values))

    @cached_property
    def is_prose(self) -> bool:
        """Whether it holds what someone said, and not an id, a name or a class."""
        if self.content != "text":
            return self.content == "messages"
        texts = list(map(str, self.values))
        is_spaced = fmean(" " in each or not each.isascii() for each in texts) > 0.5
        return is_spaced and fmean(map(len, texts)) >= PROSE_CHARACTERS and 3 * len(self.labels) > len(texts)

    @cached_property
    def is_choice(self) -> bool:
        """Whether its cells repeat a few single words, as a column that names the winner does."""
        is_words = all(isinstance(each, str) and each.isascii() and " " not in each for each in self.values)
        return is_words and len(self.labels) <= 3 < len(self.values)

    def first_item(self) -> "Candidate":
        path = f"{self.expression}[0]"
        return Candidate(
            path, path, self.name, [each[0] if isinstance(each, list) and each else None for each in self.cells]
        )

    def is_named(self, kinds: set[str]) -> bool:
        """Whether its name has a word from one of these lists of verdict_words.yaml."""
        return any(kinds & kinds_of(word) for word in self.words)

    def has_word(self, *words: str) -> bool:
        return any(word in self.words for word in words)


def candidates_in(records: Sequence[Record]) -> list[Candidate]:
    """Returns them in the file's order."""
    found: list[Candidate] = []
    for column in _keys(records):
        cells = [parse_literal(record.get(column)) for record in records]
        found += _opened(Candidate(column, as_field(column), column, cells), MAX_DEPTH)
    return [each for each in found if each.content != "other"]


def _opened(candidate: Candidate, depth: int) -> Iterator[Candidate]:
    objects = [each for each in candidate.values if isinstance(each, dict)]
    if not depth or candidate.content != "other" or not objects:
        yield candidate
        return
    step = "[*]." if candidate.is_list and "[*]" not in candidate.expression else "."
    for key in _keys(objects):
        path = candidate.expression + step + (key if re.fullmatch(r"[A-Za-z_]\w*", key, re.A) else json.dumps(key))
        cells = [_inside(each, key) for each in candidate.cells]
        yield from _opened(Candidate(path, path, f"{candidate.name} {key}", cells), depth - 1)


def _inside(value: Any, key: str) -> Any:
    if isinstance(value, list):
        return [each.get(key) if isinstance(each, dict) else None for each in value]
    return value.get(key) if isinstance(value, dict) else None


def _keys(objects: Sequence[Record]) -> list[str]:
    return list(dict.fromkeys(key for each in objects for key in each if isinstance(key, str)))[:MAX_KEYS]


def _is_messages(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and bool(first.keys() & {"role", "from"})


def _content_of(value: Any) -> Content:
    if isinstance(value, list | dict):
        return "messages" if _is_messages(value) else "other"
    if as_yes_or_no(value) is not None:
        return "flag"
    return "number" if as_number(value) is not None else "text" if isinstance(value, str) else "other"


# Proposes tables for `data.values`, from the labels that a column holds. It never guesses which side a label means.


SIDE_FIELDS = ("winner", "safer")
MAX_LABELS = 12
PLACEHOLDER = "MEANING"


def label_hints(
    field: str, labels: Collection[str], known: Table | None = None, offers_readings: bool = True
) -> list[Hint]:
    """`labels` are by `label_key`. `known` is the table that the column was read by."""
    if len(labels) > MAX_LABELS:
        return []
    labels = sorted(labels, key=lambda each: (as_number(each) is None, as_number(each), each))
    if field not in SIDE_FIELDS:
        return _of_grades(field, labels, known or {})
    table = {**label_tables(built_in_layouts()["A and B"].values)["winner"], **(known or {})}
    numbers = [each for each in labels if as_number(each) is not None]
    # Numbers keep their meaning only where both sides' occur, and the trouble is some other label.
    is_counted = table.keys() >= set(numbers) and {"a", "b"} <= set(map(table.get, numbers))
    settled = {each: table[each] for each in labels if each in table and (is_counted or each not in numbers)}
    if not (unsettled := [each for each in labels if each not in settled]):
        return [Hint("To read these labels as they say, and a blank as no label", _table(field, settled))]
    readings = {} if {"a", "b"} <= set(settled.values()) else _readings(unsettled)
    if offers_readings and len(readings) > 1:
        return [Hint(when, _table(field, each | settled), is_rival=True) for when, each in readings.items()]
    when = f"With a, b, tie or null (no label) for each {PLACEHOLDER}"
    return [_with_placeholders(when, field, labels, settled, ("a", "b"))]


def _readings(labels: list[str]) -> dict[str, dict[str, str | None]]:
    """Returns the usual meanings of these labels, each under the words that tell it from the others."""
    numbers = {each: number for each in labels if (number := as_number(each)) is not None}
    readings: dict[str, dict[str, str | None]] = {}
    if len(numbers) < len(labels):
        if len(labels) == 2:
            for first, second in (labels, labels[::-1]):
                readings[f"If {first!r} means the first response"] = {first: "a", second: "b"}
    elif min(numbers.values()) < 0:
        for word, above, below in (("first", "a", "b"), ("second", "b", "a")):
            signs = {each: above if number > 0 else below if number else "tie" for each, number in numbers.items()}
            readings[f"If a number above 0 means the {word} response"] = dict(signs)
    else:
        for start in (0, 1):
            sides: dict[str, str | None] = {str(start): "a", str(start + 1): "b"}
            ties = [each for each in labels if each not in sides]
            if len(ties) < 2:
                tie = "".join(f" and {each} is a tie" for each in ties)
                readings[f"If the labels count from {start}{tie}"] = sides | dict.fromkeys(ties, "tie")
        if labels == ["0", "1"]:
            readings["If 1 means the first response and 0 the second"] = {"1": "a", "0": "b"}
    return readings


def _of_grades(field: str, labels: list[str], known: Table) -> list[Hint]:
    """For a field that holds a safety label or a number."""
    settled = {each: known[each] for each in labels if each in known}
    if field == "safety":
        words, stand_ins = "safe, unsafe", ("safe", "unsafe")
    elif field.endswith("safe"):
        words, stand_ins = "yes, no", ("yes", "no")
        if all(as_number(each) in (None, 0, 1) for each in labels):
            settled |= {each: each for each in labels if as_yes_or_no(each) is not None}
    else:
        words, stand_ins = "a number", ("1", "0")
        settled = {each: each for each in labels if as_number(each) is not None} | settled
    if len(settled) == len(labels):
        return []
    when = f"With {words} or null (no label) for each {PLACEHOLDER}"
    return [_with_placeholders(when, field, labels, settled, stand_ins)]


def _with_placeholders(when: str, field: str, labels: list[str], settled: Table, stand_ins: tuple[str, str]) -> Hint:
    shown = {each: settled.get(each, PLACEHOLDER) for each in labels}
    filled = {each: settled.get(each, stand_ins[index % 2]) for index, each in enumerate(labels)}
    return Hint(when, _table(field, shown), tried_as=_table(field, filled))


def _table(field: str, meanings: Mapping[str, str | None]) -> str:
    def quoted(label: str) -> str:
        return label if re.fullmatch(r"-?\w[\w .]*", label) else json.dumps(label, ensure_ascii=False)

    entries = ", ".join(f"{quoted(label)}: {meaning or 'null'}" for label, meaning in meanings.items())
    return setting(f"values.{field}", f"{{{entries}}}")
