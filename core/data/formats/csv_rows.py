"""Parses delimited text into rows of cells, and keeps track of the line on which each starts."""

import csv
from collections.abc import Iterable, Iterator
from typing import Any

from core.data.formats.text import BLOCK, count_lines, lines_of
from core.data.problems import RowProblem

DELIMITERS = ",\t;|"
QUOTING_ADVICE = 'Put quotes around a cell that contains a quote, and double the inner ones: "a ""b"" c".'
Dialect = dict[str, Any]
Row = tuple[int, list[str], list[str]]
"""The number of a row's first line, its cells, and its lines as they were written."""


def was_converted(start: str) -> bool:
    """If no line ends in a bare LF, the whole file was converted to CRLF, including the line breaks inside cells."""
    return start.count("\n", 0, BLOCK) == start.count("\r\n", 0, BLOCK)


def is_spaced(lines: Iterable[str], delimiter: str) -> bool:
    """Hand-typed files put a space after each delimiter. Checks the header, and the first row's second cell."""
    rows = csv.reader(lines, delimiter=delimiter)
    return delimiter != "\t" and all(cell.startswith(" ") for cell in (*next(rows, [])[1:], *next(rows, [])[1:2]))


def overflow_advice(delimiter: str) -> str:
    return f"Put quotes around a cell that holds {delimiter!r}."


def csv_rows(blocks: Iterable[str], dialect: Dialect, is_converted: bool, first_line: int) -> Iterator[Row]:
    written: list[str] = []
    number = start = first_line

    def lines() -> Iterator[str]:
        nonlocal number, start
        for line, is_blank in lines_of(blocks, dialect["delimiter"]):
            if written or not is_blank:  # blank lines matter only inside a quoted cell
                start = start if written else number
                written.append(line)
                yield line.replace("\r\n", "\n") if is_converted and '"' in written[0] else line
            number += count_lines(line) if is_blank else 1

    try:
        for cells in csv.reader(lines(), **dialect):
            yield start, cells, written
            written = []
    except csv.Error as error:
        cause = f"the quotes do not pair up from line {start} ({error})."
        raise RowProblem(None, f"{cause} {QUOTING_ADVICE}") from error
