"""CSV and TSV. Every cell stays text, so that `007`, `NA` and `null` mean what they say."""

import csv
import io
import re
from collections import deque
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from core.data.formats.text import Record, bounded_lines, open_text
from core.data.limits import MAX_ROW_BYTES
from core.data.problems import RowProblem

DELIMITERS = ",\t;|"
MAX_LINES_ABOVE_HEADER = 30
LOOK_CHARACTERS = 1 << 20


def column_key(name: str) -> str:
    """Columns are matched whatever their case, and with spaces or dashes for underscores."""
    return re.sub(r"[\s-]+", "_", name.replace("\ufeff", "").strip()).lower()


def delimited_records(path: Path, known_columns: Collection[str]) -> Iterator[Record | RowProblem]:
    csv.field_size_limit(MAX_ROW_BYTES)
    with open_text(path, newline="") as file:
        start = file.read(LOOK_CHARACTERS)
    lines_above, delimiter, header = _find_header(start, known_columns)
    # Where no line ends in a bare \n, the whole file was converted, and the line ends inside its cells too.
    was_converted = not re.search(r"(?<!\r)\n", start)
    dialect = _dialect(start, lines_above, delimiter)
    with open_text(path, newline="") as file:
        lines = islice(bounded_lines(file), lines_above + 1, None)
        try:
            for cells in csv.reader(
                (line.replace("\r\n", "\n") if was_converted else line for line in lines), **dialect
            ):
                # Files that were joined repeat their header.
                if any(map(str.strip, cells)) and [cell.lstrip("\ufeff").strip() for cell in cells] != header:
                    yield _record(header, cells, delimiter)
        except csv.Error as error:
            advice = 'A cell with a quote in it must be quoted whole, with the quote doubled: "a ""b"" c".'
            raise RowProblem(None, f"the quotes do not pair up ({error}). {advice}") from error


def _dialect(start: str, lines_above: int, delimiter: str) -> dict[str, Any]:
    lines = io.StringIO(start, newline="").readlines()[lines_above:] or [""]
    # As people type it: a space after each delimiter, in the header and from the first row on.
    first_two = list(islice(csv.reader(lines, delimiter=delimiter), 2))
    telling = [cell for index, cells in enumerate(first_two) for cell in cells[1 : 2 if index else None]]
    is_spaced = delimiter != "\t" and all(cell.startswith(" ") for cell in telling)
    dialect: dict[str, Any] = {"delimiter": delimiter, "strict": True, "skipinitialspace": is_spaced}
    try:
        deque(csv.reader(lines, **dialect), maxlen=0)
    except csv.Error:
        # A TSV is often written with no quoting at all. Then each line is a whole row.
        whole_lines = lines[: -1 if len(start) == LOOK_CHARACTERS else None]
        if delimiter == "\t" and len({line.count("\t") for line in whole_lines if line.strip()}) == 1:
            dialect["quoting"] = csv.QUOTE_NONE
    return dialect


def _find_header(start: str, known_columns: Collection[str]) -> tuple[int, str, list[str]]:
    """The line and delimiter that give the most known columns, and failing that the first line that is split."""
    candidates = []
    for number, line in enumerate(re.split(r"\r\n|\r|\n", start, maxsplit=MAX_LINES_ABOVE_HEADER)[:-1] or [start]):
        for delimiter in DELIMITERS:
            names = [name.strip() for name in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
            known, filled = len({*map(column_key, names)}.intersection(known_columns)), sum(map(bool, names))
            candidates.append(((known, min(filled, 2), -number, filled), (number, delimiter, names)))
    return max(candidates, key=lambda each: each[0])[1]


def _record(header: list[str], cells: list[str], delimiter: str) -> Record | RowProblem:
    named = max((index + 1 for index, name in enumerate(header) if name), default=0)
    if any(map(str.strip, cells[named:])):
        advice = f"Put quotes around a cell that holds {delimiter!r}."
        return RowProblem(None, f"it has {len(cells)} cells, and the header names {named}. {advice}")
    record: Record = {}
    for index, name in enumerate(header):
        value = cells[index] if index < len(cells) else None
        if not name and value and not re.fullmatch(r"\s*\d*\s*", value):  # pandas leaves its index unnamed
            name = f"column {index + 1}"
        if name and record.setdefault(name, value) != value:
            return RowProblem(name, "given twice, with different values.")
    return record
