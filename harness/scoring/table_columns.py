"""Chooses a table's columns, so that its size grows with its values and not with rows times names."""

from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any

from core.data.formats.text import Record
from core.data.layouts.catalog import known_names
from harness.scoring.json_values import as_json

COMMON_SHARE = 0.1
MAX_RARE_COLUMNS, MAX_RARE_NAME = 32, 100


def table_columns(rows: Iterable[Record]) -> list[str]:
    """Returns the names that are common, and the first few rare ones, in the order in which they appear.

    Among the rare ones, those that Scorewright reads come first, such as the `reason` of one row in a million.
    """
    counts, total = Counter[str](), 0
    for row in rows:
        counts.update(row.keys())
        total += 1
    common = {name for name, count in counts.items() if count >= COMMON_SHARE * total}
    rare = [name for name in counts if name not in common and len(name) <= MAX_RARE_NAME]
    rare.sort(key=lambda name: (name not in known_names(), -counts[name]))
    chosen = common.union(rare[:MAX_RARE_COLUMNS])
    return [name for name in counts if name in chosen]


def note_on_others(row: Record, columns: Collection[str]) -> dict[str, Any]:
    """Returns the part of a row's notes that holds the values which have no column."""
    others = {name: as_json(value) for name, value in row.items() if name not in columns}
    return {"others": others} if others else {}
