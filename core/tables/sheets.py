"""Reads one sheet of an Excel workbook as a table. Its cells become the text that a CSV export would hold.

Reference: layouts > File formats > Excel

An `.xlsx`, `.xlsm` or `.xls` file is read as a table, without number formats, and with merged cells filled. If several
sheets could be the data, name one with `data.sheet`. A date, an error or a formula with no saved value is refused where
text is needed. A cell of 32,767 characters is reported, since Excel has probably cut it.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any

from core.base.errors import BadInput
from core.rows.problems import RowProblem
from core.tables.body import TableBody, Warn
from core.tables.headers import MAX_ROWS_ABOVE_HEADER, Header, find_header
from core.tables.text import Record
from core.tables.workbooks import Workbook, address

EXCEL_CELL_CHARACTERS = 32_767
Rows = Iterator[tuple[int, list[Any]]]


@dataclass(frozen=True, repr=False)
class NoValue:
    """Stands for an error or an uncomputed formula. Like a date it is not a string, so it cannot pass for text."""

    description: str

    def __repr__(self) -> str:
        return self.description


def sheet_records(
    path: Path, known_columns: Collection[str], sheet: str | None, warn: Warn, on_row: Callable[[int], object]
) -> Iterator[Record | RowProblem]:
    """`on_row` gets each record's row in the sheet, just before the record is yielded."""
    book = Workbook(path)
    if sheet is None:
        sheet = _choose(book, path, known_columns, warn)
    elif sheet not in book.sheets:
        raise BadInput(
            f"data.sheet: {path} has no sheet {sheet}.",
            f"Its sheets are: {', '.join(book.sheets)}.",
            cause="no_such_sheet",
        )
    if sheet is None:
        return

    def warn_of_sheet(note: str) -> None:
        warn(f"sheet {sheet}, {note}")

    header, rows = _split(_noting_cuts(_rows(book, sheet), warn_of_sheet), known_columns)
    if header:
        advice = "Give each column that holds something a name."
        for number, record in TableBody(header, known_columns, warn_of_sheet, "sheet row", advice).records(rows):
            on_row(number)
            yield record


def _choose(book: Workbook, path: Path, known_columns: Collection[str], warn: Warn) -> str | None:
    if len(book.sheets) == 1:
        return book.sheets[0]
    headers = {name: header for name in book.sheets if (header := _split(_rows(book, name), known_columns)[0])}
    if len(headers) < 2:
        return next(iter(headers), None)
    known = [name for name, header in headers.items() if header.known]
    if len(known) != 1:
        raise BadInput(
            f"{path} has several sheets: {', '.join(headers)}.",
            "Choose one with data.sheet=NAME.",
            cause="several_sheets",
        )
    others = ", ".join(name for name in headers if name != known[0])
    warn(f"sheet {known[0]}: only this sheet has known columns, so these are not read: {others}. See data.sheet.")
    return known[0]


def _split(rows: Rows, known_columns: Collection[str]) -> tuple[Header | None, Rows]:
    """Returns the header, and the rows below it."""
    first = list(islice(rows, 2 * MAX_ROWS_ABOVE_HEADER))
    gaps: dict[int, list[str]] = {number - 1: [] for number, _ in first}
    parsing = gaps | {number: list(map(str, cells)) for number, cells in first}
    header = find_header([dict(sorted(parsing.items()))], known_columns)
    return header, chain((row for row in first if header and row[0] > header.line), rows)


def _rows(book: Workbook, name: str) -> Rows:
    """Yields the rows that are not blank, with their numbers in the sheet."""
    sheet, valueless = book.load(name)
    (_, left), (bottom, right) = sheet.start or (0, 0), sheet.end or (-1, -1)
    marks: dict[int, dict[int, NoValue]] = defaultdict(dict)
    for (row, column), what in valueless.items():
        marks[row][column] = NoValue(f"{what} in {address(row, column)}")
        bottom, right = max(bottom, row), max(right, column)
    merges = sorted(sheet.merged_cell_ranges or (), reverse=True)
    filling: list[tuple[int, range, Any]] = []
    values = chain(sheet.iter_rows() if sheet.start else (), repeat([]))
    for row, given in zip(range(bottom + 1), values, strict=False):
        if given.count("") == len(given) and row not in marks:
            continue
        # calamine leaves out the empty columns on the left.
        cells = [""] * left + [cell if type(cell) is str else _as_exported(cell) for cell in given]
        cells += [""] * (right + 1 - len(cells))
        for column, mark in marks.get(row, {}).items():
            cells[column] = cells[column] or mark
        while merges and merges[-1][0][0] <= row:
            (top, first), (last_row, last) = merges.pop()
            if top == row and first <= right:
                filling.append((last_row, range(first, min(last, right) + 1), cells[first]))
        filling = [each for each in filling if each[0] >= row]
        if sum(len(columns) for _, columns, _ in filling) > len(cells):
            raise RowProblem(None, f"merged cells overlap in sheet row {row + 1}. Unmerge them.", fault="merged_cells")
        for _, columns, value in filling:
            cells[columns.start : columns.stop] = [value] * len(columns)
        if any(str(cell).strip() for cell in cells):
            yield row + 1, cells


def _as_exported(cell: Any) -> Any:
    """Dates and times stay as they are: the text that Excel turned into one, such as 1/2, is lost."""
    if isinstance(cell, bool):
        return "TRUE" if cell else "FALSE"
    return repr(cell).removesuffix(".0") if isinstance(cell, int | float) else cell


def _noting_cuts(rows: Rows, warn: Warn) -> Rows:
    cut = []
    for number, cells in rows:
        for column, cell in enumerate(cells):
            # Excel counts an emoji as two characters, and the libraries that write its files count one.
            is_long = type(cell) is str and len(cell) > EXCEL_CELL_CHARACTERS // 2
            if is_long and EXCEL_CELL_CHARACTERS in (len(cell), len(cell.encode("utf-16-le")) // 2):
                cut.append(address(number - 1, column))
        yield number, cells
    if cut:
        more = f" Other such cells: {len(cut) - 1:,}." if len(cut) > 1 else ""
        warn(f"cell {cut[0]}: it has {EXCEL_CELL_CHARACTERS:,} characters, so Excel probably cut it short.{more}")
