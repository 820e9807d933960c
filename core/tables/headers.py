"""Finds a table's header among its first records, under any title."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

MAX_ROWS_ABOVE_HEADER = 30
NOTES = "scorewright_cells"
"""The column that marks a table as Scorewright's own. cell_notes.py reads it."""
SEPARATORS = re.compile(r"[\s-]+")
Parsing = Mapping[int, list[str]]
"""A table's first records in order, by the line on which each starts. A blank one has no cells."""


@lru_cache(maxsize=4096)
def column_key(name: str) -> str:
    """Normalizes a column name for matching: case is ignored, and spaces and dashes count as underscores."""
    return SEPARATORS.sub("_", name.replace("\ufeff", "").strip()).lower()


@dataclass(frozen=True)
class Header:
    parsing: Parsing
    line: int
    names: list[str]
    keys: frozenset[str]
    known: frozenset[str]


def find_header(parsings: Sequence[Parsing], known_columns: Collection[str]) -> Header | None:
    """Picks the record with the most known columns, or else the first with two names, unless it is another's row.

    `parsings` has one entry for each delimiter. A line that is inside a quoted cell in any of them is never picked.
    """

    def read(parsing: Parsing, line: int) -> Header:
        names = [NOTES if column_key.__wrapped__(cell) == NOTES else cell.strip() for cell in parsing[line]]
        keys = frozenset(map(column_key.__wrapped__, filter(None, names)))  # long cells would fill the cache
        return Header(parsing, line, names, keys, keys.intersection(known_columns))

    for parsing in parsings:  # Scorewright's own tables leave no doubt
        if (line := next((line for line, cells in parsing.items() if cells), None)) and NOTES in parsing[line]:
            return read(parsing, line)
    lines = [line for line in parsings[0] if all(each.get(line) for each in parsings)][:MAX_ROWS_ABOVE_HEADER]
    readings = ([read(parsing, line) for parsing in parsings] for line in lines)
    found = [max(each, key=lambda it: (len(it.known), sum(map(bool, it.names)))) for each in readings]
    possible = (each for index, each in enumerate(found) if not any(_is_row(each, above) for above in found[:index]))
    return max(possible, key=lambda each: (len(each.known), min(len(each.keys), 2), _width(each)), default=None)


def _width(header: Header) -> int:
    """Where no name is known, a narrower record above is a title. It only decides which columns an error lists."""
    return 0 if header.known else max((index + 1 for index, name in enumerate(header.names) if name), default=0)


def _is_row(record: Header, above: Header) -> bool:
    """Whether a record belongs to a table that starts at `above`, which is otherwise a title."""
    if len(above.keys) < 2:
        others = (cells for line, cells in record.parsing.items() if above.line < line != record.line)
        is_split = [len(cells) > 1 for cells in others if cells]
        return bool(above.known) and 2 * sum(is_split) <= len(is_split)
    between = [cells for line, cells in above.parsing.items() if above.line < line < record.line]
    if any(between) and (len(above.known) > 1 or above.keys <= record.keys):
        return True
    cells, width = above.parsing[record.line], len(above.keys) + (not above.names[0])  # pandas leaves its index unnamed
    fits = sum(map(bool, map(str.strip, cells))) <= width and (record.parsing is above.parsing or len(cells) >= width)
    # Names that mean nothing to us are a header only if rows lead from them to this record, with no gap before it.
    return fits and bool(above.known or (between and between[-1]))
