"""Reads JSON Lines, a JSON array, or one or more objects. The format is detected from the content, not the name.

Reference: layouts > File formats > JSON

A `.jsonl`, `.ndjson` or `.json` file holds JSON Lines, an array, concatenated objects, or one object that holds the
rows: under one key, by id, or by column as pandas writes them. A Markdown fence around it is skipped.
"""

import json
import re
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from core.rows.problems import MAX_NESTING, MAX_ROW_BYTES, RowProblem
from core.tables.headers import column_key
from core.tables.text import FENCE, TOO_LARGE, WHITESPACE, Record, blocks_of, lines_of, open_text

# Finds the rows in a file that is one JSON object: under a key, by id, or by column as pandas writes them.


ID = "id"
WRAPPER = "data"
"""Label Studio's name for a column, and many other programs' for all the rows."""


def rows_within(whole: Record, known_columns: Collection[str]) -> list[Any] | None:
    """Returns None if the object is itself a row."""

    def known(names: Iterable[str]) -> int:
        return sum(column_key(name) in known_columns for name in names if name != WRAPPER)

    values = list(whole.values())
    if whole.keys() - {"index"} == {"columns", WRAPPER} and _are(list, values) and _are(list, whole[WRAPPER]):
        names = list(map(str, whole["columns"]))
        return [dict(zip(names, row, strict=True)) if len(row) == len(names) else row for row in whole[WRAPPER]]
    if _are(dict, values) and all(values) and not any(map(_is_message, values)):
        is_aligned = all(each.keys() == values[0].keys() for each in values)
        if is_aligned and not known(values[0]) and (known(whole) or all(map(str.isdecimal, values[0]))):
            return [{name: column[key] for name, column in whole.items()} for key in values[0]]
        is_alike = len(values) > 1 and all(each.keys() & values[0].keys() for each in values)
        if not known(whole) and (is_alike or (known(values[0]) and WRAPPER not in whole)):
            return [row if ID in row else {ID: key} | row for key, row in whole.items()]
    lists = {key: each for key, each in whole.items() if isinstance(each, list) and _are(dict, each)}
    lists = {key: each for key, each in lists.items() if not known([key]) and not _is_message(each[0])}
    if len(lists) == 1:
        (rows,) = lists.values()
        has_prompt = any(column_key(name) in ("prompt", "question", "instruction") for name in whole)
        if known(rows[0]) >= known(whole) and not has_prompt:
            return rows
    is_by_column = _are(list, values) and len(set(map(len, values))) == 1 and len(values[0]) > 1 and known(whole)
    if is_by_column and not any(_is_message(each[0]) for each in values):
        return [dict(zip(whole, row, strict=True)) for row in zip(*values, strict=True)]
    return None


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and bool(value.keys() & {"role", "from"})


def _are(kind: type, values: Collection[Any]) -> bool:
    return bool(values) and all(isinstance(each, kind) for each in values)


CHUNK = 1 << 20
SPACE = re.compile(f"[{WHITESPACE}\ufeff]*+(?:{FENCE.pattern}[{WHITESPACE}]*+)*+")
COMMENTS = re.compile(r"\A(?:(?://|#).*\s*)++")
"""JSON has none. They are passed over only to tell the format, so that each is one error."""
SLIPS = {
    re.compile(r"//|/\*|#"): "JSON has no comments",
    re.compile(r"['\u2018\u201c]"): "JSON needs straight double quotes",
    re.compile(r"(True|False|None)\b"): "JSON writes true, false and null in lower case",
    re.compile(r"[]}]|,\s*([]}]|\Z)"): "a stray comma or bracket",
}
"""What hand-written JSON has at the place where it fails, and the cause in plain words."""
TOO_DEEP = f"the row is nested more than {MAX_NESTING} levels deep."


class _Repeated(dict[str, Any]):
    """A JSON object in which `key` appeared twice with different values."""

    key: str


def _object(items: list[tuple[str, Any]]) -> Record:
    record = dict(items)
    if len(record) < len(items) and (keys := [key for key, value in items if record[key] != value]):
        record = _Repeated(record)
        record.key = keys[0]
    return record


CONTAINERS = frozenset((dict, list, _Repeated))
DECODER = json.JSONDecoder(object_pairs_hook=_object, strict=False)


def json_records(path: Path, known_columns: Collection[str]) -> Iterator[Record | RowProblem]:
    with open_text(path) as file:
        start = COMMENTS.sub("", SPACE.sub("", file.read(CHUNK), count=1), count=1)
    with open_text(path) as file:
        if start.startswith("["):
            yield from map(_checked, _Values(file))
            return
        records = map(_checked, _Values(file)) if re.match(r"\{\s*\n", start) else _by_line(file)
        if (first := next(records, None)) is None:
            return
        # An object that holds all the rows is the only one in its file.
        rows = rows_within(first, known_columns) if isinstance(first, dict) else None
        following = [] if rows is None else list(islice(records, 1))
        yield from chain([first], following, records) if rows is None or following else map(_checked, rows)


def _by_line(file: IO[str]) -> Iterator[Record | RowProblem]:
    for line, is_blank in lines_of(blocks_of(file), "\ufeff"):
        if not is_blank and (line[0] == "{" or not SPACE.fullmatch(line)):
            yield json_record(line, "JSON Lines needs one complete object on each line.")


def json_record(line: str, advice: str) -> Record | RowProblem:
    try:
        return _checked(DECODER.decode(line.lstrip("\ufeff")))
    except RecursionError:
        return RowProblem(None, TOO_DEEP, fault="too_deep")
    except ValueError as error:
        place = f", at character {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else ""
        return RowProblem(None, f"not valid JSON ({_cause(error)}{place}). {advice}", fault="not_json")


def _cause(error: ValueError) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return str(error)
    slips = (cause for slip, cause in SLIPS.items() if slip.match(error.doc, error.pos))
    return next(slips, error.msg.removesuffix(" starting at"))


def _checked(record: object) -> Record | RowProblem:
    if not isinstance(record, dict):
        return RowProblem(None, "expected a JSON object, with a key for each column.", fault="not_an_object")
    level: list[Any] = [record]
    for _ in range(MAX_NESTING):
        deeper = []
        for each in level:
            if type(each) is _Repeated:
                return RowProblem(each.key, "given twice, with different values.", fault="repeated_column")
            for value in each.values() if type(each) is dict else each:
                if type(value) in CONTAINERS:
                    deeper.append(value)
        if not (level := deeper):
            return record
    return RowProblem(None, TOO_DEEP, fault="too_deep")


class _Values:
    """Streams top-level JSON values, or the items of top-level arrays, one at a time. Any error ends the stream."""

    def __init__(self, file: IO[str]) -> None:
        self._file, self._text, self._at = file, "", 0

    def __iter__(self) -> Iterator[object]:
        while first := self._peek():
            if first != "[":
                yield self._value()
                continue
            self._at += 1
            while self._peek() != "]":
                yield self._value()
                if self._peek() not in (",", "]"):
                    raise RowProblem(
                        None,
                        "not valid JSON (expected , or ] before this row). The file may be cut short.",
                        fault="not_json",
                    )
                self._at += self._peek() == ","
            self._at += 1

    def _peek(self) -> str:
        while True:
            self._at = SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _value(self) -> object:
        while True:
            try:
                value, self._at = DECODER.raw_decode(self._text, self._at)
                return value
            except RecursionError:
                raise RowProblem(None, TOO_DEEP, fault="too_deep") from None
            except ValueError as error:
                cause = _cause(error)
                may_be_cut = cause == "Unterminated string" or len(self._text) - getattr(error, "pos", 0) < 16
                if may_be_cut and len(self._text) - self._at > MAX_ROW_BYTES:
                    raise RowProblem(None, TOO_LARGE, fault="row_too_large") from None
                if not (may_be_cut and self._read_more()):
                    raise RowProblem(
                        None, f"not valid JSON ({cause}). Fix it there, or copy it again.", fault="not_json"
                    ) from None

    def _read_more(self) -> bool:
        more = self._file.read(max(CHUNK, len(self._text) - self._at))
        self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)
