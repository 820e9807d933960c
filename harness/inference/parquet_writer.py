"""Writes rows as Parquet. A column whose values have no one type holds text, and notes say which of it is JSON."""

import json
from collections.abc import Callable, Iterable, Iterator
from datetime import date, time, timedelta
from functools import reduce
from itertools import islice
from typing import IO, Any

import pyarrow
import pyarrow.parquet

from core.reading.prompts import SURROGATE
from core.tables.headers import NOTES
from core.tables.text import Record
from harness.inference.csv_writer import UNWRITABLE, note_on_others, table_columns
from harness.inference.json_values import json_text, json_value

GROUP_BYTES, GROUP_ROWS = 32 << 20, 20_000
BATCH_ROWS = 16
"""How many rows are converted at a time. Few, since each may hold large images."""
MAX_EXACT_INTEGER = 2**53
MAX_LEAVES = 256
"""Each field of a struct is stored for every row, even if only one row has the struct."""
ValueShape = Any
"""What some values have in common: a leaf's name or Arrow type, a list of one shape, or a dict of shapes."""
LEAVES = {
    "null": pyarrow.null(),
    "bool": pyarrow.bool_(),
    "int": pyarrow.int64(),
    "large int": pyarrow.int64(),
    "float": pyarrow.float64(),
    "str": pyarrow.string(),
    "bytes": pyarrow.binary(),
    "mixed": pyarrow.string(),
}
WIDER = {frozenset(("int", "float")): "float", frozenset(("int", "large int")): "large int"}


def write_parquet(rows: Callable[[], Iterable[Record]], file: IO[bytes]) -> None:
    """Reads `rows()` three times: the schema must fit every row before the first is written."""
    shapes: dict[str, ValueShape] = dict.fromkeys(table_columns(rows()), "null")
    is_ragged = False
    for row in rows():
        is_ragged = is_ragged or row.keys() != shapes.keys()
        for name in row.keys() & shapes.keys():
            shapes[name] = _common(shapes[name], _shape(row[name]))
    shapes = {name: "mixed" if _leaves(shape) > MAX_LEAVES else shape for name, shape in shapes.items()}
    headings = {name: name if _is_fit_heading(name) else json.dumps(name) for name in shapes}
    has_notes = is_ragged or "mixed" in shapes.values() or list(headings.values()) != list(shapes)
    fields = [(headings[name], _arrow_type(shape)) for name, shape in shapes.items()]
    schema = pyarrow.schema(fields + [(NOTES, pyarrow.string())] * has_notes)

    def cells_of(row: Record) -> Record:
        cells, notes = {}, dict[str, list[str]]()
        for name, heading in headings.items():
            value = cells[heading] = row.get(name)
            if name not in row:
                notes.setdefault("absent", []).append(heading)
            elif shapes[name] == "mixed" and _shape(value) not in ("null", "str"):
                cells[heading] = json_text(json_value(value))
                notes.setdefault("json", []).append(heading)
        return cells | {NOTES: json_text(notes | note_on_others(row, headings))} if has_notes else cells

    with pyarrow.parquet.ParquetWriter(file, schema) as writer:
        for group in _row_groups(map(cells_of, rows()), schema):
            writer.write_table(group)


def _row_groups(rows: Iterator[Record], schema: Any) -> Iterator[Any]:
    batches, size = [], 0
    while some := list(islice(rows, BATCH_ROWS)):
        batches.append(pyarrow.RecordBatch.from_pylist(some, schema))
        size += batches[-1].get_total_buffer_size()
        if size >= GROUP_BYTES or len(batches) * BATCH_ROWS >= GROUP_ROWS:
            yield pyarrow.Table.from_batches(batches)
            batches, size = [], 0
    if batches:
        yield pyarrow.Table.from_batches(batches)


def _is_fit_heading(name: str) -> bool:
    return name != NOTES and not name.startswith('"') and not UNWRITABLE.search(name)


def _shape(value: Any) -> ValueShape:
    if isinstance(value, str):
        return "str" if value.isascii() or not SURROGATE.search(value) else "mixed"
    if value is None:
        return "null"
    if isinstance(value, bool | float | bytes):
        return type(value).__name__
    if isinstance(value, int):
        return "int" if abs(value) <= MAX_EXACT_INTEGER else "large int" if abs(value) < 2**63 else "mixed"
    if isinstance(value, list):
        return _list_of(reduce(_common, map(_shape, value), "null"))
    if isinstance(value, dict) and value and not UNWRITABLE.search("".join(value)):  # Parquet has no empty struct
        return _struct_of({key: _shape(each) for key, each in value.items()})
    return pyarrow.scalar(value).type if isinstance(value, date | time | timedelta) else "mixed"


def _common(first: ValueShape, second: ValueShape, may_widen: bool = True) -> ValueShape:
    if first == "null" or second == "null":
        return second if first == "null" else first
    if isinstance(first, list) and isinstance(second, list):
        return _list_of(_common(first[0], second[0], may_widen))
    if isinstance(first, dict) and isinstance(second, dict):
        # A tool call's arguments go into the prompt as JSON, so a key's order counts, and 1 must not become 1.0.
        is_alike = list(first) == list(second)
        return _struct_of({key: _common(first[key], second[key], False) for key in first}) if is_alike else "mixed"
    if first == second:
        return first
    are_names = isinstance(first, str) and isinstance(second, str)
    return WIDER.get(frozenset((first, second)), "mixed") if are_names and may_widen else "mixed"


def _list_of(item: ValueShape) -> ValueShape:
    return "mixed" if item == "mixed" else [item]


def _struct_of(fields: dict[str, ValueShape]) -> ValueShape:
    return "mixed" if "mixed" in fields.values() else fields


def _leaves(shape: ValueShape) -> int:
    if isinstance(shape, list | dict):
        return sum(map(_leaves, shape.values() if isinstance(shape, dict) else shape))
    return 1


def _arrow_type(shape: ValueShape) -> Any:
    if isinstance(shape, list):
        return pyarrow.list_(_arrow_type(shape[0]))
    if isinstance(shape, dict):
        return pyarrow.struct({key: _arrow_type(each) for key, each in shape.items()})
    return LEAVES[shape] if isinstance(shape, str) else shape
