"""Reads CSV and TSV files. Every cell stays a string, so that `007`, `NA` and `null` are not reinterpreted."""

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
SNIFF_CHARACTERS = 1 << 20


def column_key(name: str) -> str:
    """Normalizes a column name for matching: case is ignored, and spaces and dashes count as underscores."""
    return re.sub(r"[\s-]+", "_", name.replace("\ufeff", "").strip()).lower()


def delimited_records(path: Path, known_columns: Collection[str]) -> Iterator[Record | RowProblem]:
    csv.field_size_limit(MAX_ROW_BYTES)
    with open_text(path, newline="") as file:
        start = file.read(SNIFF_CHARACTERS)
    lines_above, delimiter, header = _find_header(start, known_columns)
    # If no line ends in a bare \n, the whole file was converted to CRLF, including the line breaks inside cells.
    was_converted = not re.search(r"(?<!\r)\n", start)
    dialect = _dialect(start, lines_above, delimiter)
    with open_text(path, newline="") as file:
        lines = islice(bounded_lines(file), lines_above + 1, None)
        try:
            for cells in csv.reader(
                (line.replace("\r\n", "\n") if was_converted else line for line in lines), **dialect
            ):
                # Skip blank rows, and the repeated headers of concatenated files.
                if any(map(str.strip, cells)) and [cell.lstrip("\ufeff").strip() for cell in cells] != header:
                    yield _record(header, cells, delimiter)
        except csv.Error as error:
            advice = 'Put quotes around a cell that contains a quote, and double the inner ones: "a ""b"" c".'
            raise RowProblem(None, f"the quotes do not pair up ({error}). {advice}") from error


def _dialect(start: str, lines_above: int, delimiter: str) -> dict[str, Any]:
    lines = io.StringIO(start, newline="").readlines()[lines_above:] or [""]
    # Hand-typed files put a space after each delimiter. Check the header, and the first row's second cell.
    first_two = list(islice(csv.reader(lines, delimiter=delimiter), 2))
    evidence = [cell for index, cells in enumerate(first_two) for cell in cells[1 : 2 if index else None]]
    is_spaced = delimiter != "\t" and all(cell.startswith(" ") for cell in evidence)
    dialect: dict[str, Any] = {"delimiter": delimiter, "strict": True, "skipinitialspace": is_spaced}
    try:
        deque(csv.reader(lines, **dialect), maxlen=0)
    except csv.Error:
        # A TSV is often written with no quoting at all, in which case each line is one row.
        complete_lines = lines[: -1 if len(start) == SNIFF_CHARACTERS else None]
        if delimiter == "\t" and len({line.count("\t") for line in complete_lines if line.strip()}) == 1:
            dialect["quoting"] = csv.QUOTE_NONE
    return dialect


def _find_header(start: str, known_columns: Collection[str]) -> tuple[int, str, list[str]]:
    """Returns the header's line number, delimiter and column names.

    It picks the line and delimiter that give the most known columns, or else the first line with two or more names.
    """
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
        return RowProblem(None, f"it has {len(cells)} cells, but the header has {named}. {advice}")
    record: Record = {}
    for index, name in enumerate(header):
        value = cells[index] if index < len(cells) else None
        if not name and value and not re.fullmatch(r"\s*\d*\s*", value):  # pandas leaves its index unnamed
            name = f"column {index + 1}"
        if name and record.setdefault(name, value) != value:
            return RowProblem(name, "given twice, with different values.")
    return record
