"""Reads CSV and TSV files. Every cell stays a string, so that `007`, `NA` and `null` are not reinterpreted.

Reference: layouts > File formats > CSV and TSV

The delimiter of a `.csv` or `.tsv` file may be a comma, semicolon, tab or pipe. Every cell is read as text, so `007`
and `NA` are preserved. Write lists as JSON, or as pandas writes them. If every line ends in CRLF, a CRLF inside a cell
is read as LF.

A quote that joins several complete rows into one is refused, by its line. If the file uses quoting properly elsewhere,
it is read as one row, with a warning.
"""

import csv
import io
import re
import reprlib
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any

from core.rows.problems import MAX_ROW_BYTES, RowProblem
from core.tables.body import TableBody, Warn
from core.tables.cell_notes import is_noted
from core.tables.headers import NOTES, Header, Parsing, find_header
from core.tables.text import BLOCK, Record, blocks_of, count_lines, lines_of, open_text

# Parses delimited text into rows of cells, and keeps track of the line on which each starts.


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
        raise RowProblem(None, f"{cause} {QUOTING_ADVICE}", fault="unpaired_quotes") from error


# Tells the quotes that a CSV writer put around a cell from those that are part of its text.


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


SNIFFED_LINES = 200


def delimited_records(
    path: Path, known_columns: Collection[str], is_tsv: bool, warn: Warn
) -> Iterator[Record | RowProblem]:
    def unswallowed(rows: Iterator[Row], delimiter: str, names: list[str]) -> Iterator[tuple[int, list[str]]]:
        is_quoted, width = False, len(names)
        for line, cells, written in rows:
            if len(written) > 1 and not is_noted(names, cells) and (cell := swallowing_cell(cells, delimiter, width)):
                last = line + count_lines("".join(written[:-1]))
                quote = reprlib.repr('"' + cell.splitlines()[0])
                cause = f"the quote in {quote} makes one row of lines {line} to {last}, though each is a complete row."
                if len(cells) != width or not (is_quoted or is_quoted_elsewhere(width)):
                    raise RowProblem(
                        None, f"{cause} {QUOTING_ADVICE} If it is one row, quote every cell.", fault="quote_joins_rows"
                    )
                if not is_quoted:
                    warn(f"line {line}: {cause} The file uses quoting, so this and any like it are read as one row.")
                is_quoted = True
            if width == 1 and delimiter == "," and len(cells) > 1 and all(each[:1] == " " for each in cells[1:]):
                yield line, [",".join(cells)]  # with one column, nothing shows that the delimiter is not a semicolon
            else:
                yield line, cells

    def is_quoted_elsewhere(width: int) -> bool:
        with _opened(path, known_columns, is_tsv) as again:
            return again is not None and shows_quoting(again[2], again[1], width)

    with _opened(path, known_columns, is_tsv) as opened:
        if opened:
            header, dialect, rows = opened
            table = TableBody(header, known_columns, warn, "line", overflow_advice(dialect["delimiter"]))
            for _, record in table.records(unswallowed(islice(rows, 1, None), dialect["delimiter"], header.names)):
                yield record


@contextmanager
def _opened(
    path: Path, known_columns: Collection[str], is_tsv: bool
) -> Iterator[tuple[Header, Dialect, Iterator[Row]] | None]:
    """Yields the header, the dialect, and the rows from the header on, or None for a blank file."""
    csv.field_size_limit(MAX_ROW_BYTES)
    with open_text(path, newline="") as file:
        blocks = blocks_of(file)
        first, start = _first_text(blocks)
        sniffed = list(islice(lines_of([start], DELIMITERS), SNIFFED_LINES))
        # A table of one column shows no delimiter, so the first of these is assumed.
        parsings = {each: _parsing(sniffed, first, each) for each in ("\t" if is_tsv else ",") + DELIMITERS}
        if not (header := find_header(list(parsings.values()), known_columns)):
            yield None
            return
        delimiter = next(each for each, parsing in parsings.items() if parsing is header.parsing)
        lines = io.StringIO(start, newline="").readlines()[header.line - first :]
        has_spaces = len(header.names) > 1 and (
            is_spaced(lines, delimiter) or is_spaced_outside_quotes(lines, delimiter)
        )
        dialect: Dialect = {"delimiter": delimiter, "strict": True, "skipinitialspace": has_spaces}
        is_in_doubt = delimiter == "\t" and NOTES not in header.names and may_be_unquoted(lines)
        if is_in_doubt and not is_mostly_escaped(lines):
            dialect["quoting"] = csv.QUOTE_NONE
        # The header's names were parsed leniently, and need not obey the dialect.
        length = 1 + sum(map(count_lines, header.parsing[header.line]))
        rest = chain(["".join(lines[length:])], blocks)
        body = csv_rows(rest, dialect, was_converted(start), header.line + length)
        yield header, dialect, chain([(header.line, header.names, lines[:length])], body)


def _first_text(blocks: Iterator[str]) -> tuple[int, str]:
    """Returns the first block that is not blank, and the number of its first line."""
    first = 1
    for block in blocks:
        if not all(is_blank for _, is_blank in lines_of([block], DELIMITERS)):
            return first, block + (next(blocks, "") if first > 1 else "")
        first += count_lines(block)
    return first, ""


def _parsing(lines: list[tuple[str, bool]], number: int, delimiter: str) -> Parsing:
    records, at = {}, 0
    while at < len(lines):
        reader = csv.reader((line for line, _ in lines[at:]), delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            records[number], length = ([], 1) if lines[at][1] else (next(reader), reader.line_num)
        except csv.Error:  # a quote that does not close as it should is only text, as in a title
            line = lines[at][0].rstrip("\r\n")
            records[number], length = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)), 1
        number += sum(count_lines(line) for line, _ in lines[at : at + length])
        at += length
    return records
