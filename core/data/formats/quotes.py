"""Tells the quotes that a CSV writer put around a cell from those that are part of its text."""

import csv
import re
from collections import deque
from collections.abc import Iterable

from core.data.formats.csv_rows import Dialect, Row

QUOTED = re.compile(r'"[^"]*+(?:""[^"]*+)*+"')


def may_be_unquoted(lines: list[str]) -> bool:
    """A TSV is often written with no quoting at all. Its quotes then do not pair up, and each line is one row."""
    try:
        deque(csv.reader(lines, delimiter="\t", strict=True), maxlen=0)
    except csv.Error:
        return len({line.count("\t") for line in lines if line.strip()}) == 1
    return False


def is_mostly_escaped(lines: list[str]) -> bool:
    """Whether more cells of a TSV have their quotes doubled than stray, which means that the others are damaged."""
    cells = [cell for line in lines for cell in line.rstrip("\r\n").split("\t") if '"' in cell]
    quoted = [cell for cell in cells if QUOTED.fullmatch(cell)]
    return sum('"' in cell[1:-1] for cell in quoted) > len(cells) - len(quoted)


def is_spaced_outside_quotes(lines: list[str], delimiter: str) -> bool:
    """Whether a space follows each delimiter of the first lines, except where a quote does or the cell is empty."""
    text, escaped = QUOTED.sub("", "".join(lines[:20])), re.escape(delimiter)
    return delimiter != "\t" and f"{delimiter} " in lines[0] and not re.search(rf"{escaped}[^\s{escaped}]", text)


def swallowing_cell(cells: list[str], delimiter: str, width: int) -> str | None:
    """Returns the quoted cell that spans lines, if each of the row's lines would be a complete row by itself."""
    spanning = [cell if "\n" in cell or "\r" in cell else "" for cell in cells]
    first, *others, last = delimiter.join(spanning).replace("\r", "\n").split("\n")
    is_rows = 0 < width - 1 == first.count(delimiter) == last.count(delimiter) and all(
        line.count(delimiter) == width - 1 for line in others if line.strip()
    )
    return next(filter(None, spanning)) if is_rows else None


def shows_quoting(rows: Iterable[Row], dialect: Dialect, width: int) -> bool:
    """Whether any row, from the header on, has quotes that are unlikely to be part of its text."""
    return any(
        (index == 0 and lines[0].endswith(('"', '"\n', '"\r\n'))) or _needs_quotes(cells, lines, dialect)
        for index, (_, cells, lines) in enumerate(rows)
        if len(cells) == width
    )


def _needs_quotes(cells: list[str], lines: list[str], dialect: Dialect) -> bool:
    delimiter, written = dialect["delimiter"], "".join(lines).replace("\r\n", "\n")
    escaped = (cell.replace('"', '""').replace("\r\n", "\n") for cell in cells if '"' in cell)
    if any(f'"{cell}"' in written for cell in escaped):
        return True
    if len(lines) == 1:
        return any(delimiter in cell for cell in cells)
    return (
        not (cell := swallowing_cell(cells, delimiter, len(cells)))
        # Excel and Python end a row with CRLF, and leave a bare LF inside a cell.
        or (lines[-1].endswith("\r\n") and not lines[0].endswith("\r\n"))
        # In prose, unlike between cells, a space follows each comma.
        or (not dialect["skipinitialspace"] and 0 < cell.count(delimiter) == cell.count(f"{delimiter} "))
    )
