"""Reads CSV and TSV files as data.reader=1 does, misreadings included, so that old runs resume. Never improve it."""

import csv
import io
import re
from collections import deque
from collections.abc import Collection, Iterator
from itertools import chain
from pathlib import Path

from core.data.formats.csv_rows import DELIMITERS, Dialect, csv_rows, is_spaced, overflow_advice, was_converted
from core.data.formats.headers import column_key
from core.data.formats.tables import Columns
from core.data.formats.text import BLOCK, Record, blocks_of, open_text
from core.data.limits import MAX_ROW_BYTES
from core.data.problems import RowProblem


def first_release_records(path: Path, known_columns: Collection[str]) -> Iterator[Record | RowProblem]:
    csv.field_size_limit(MAX_ROW_BYTES)
    with open_text(path, newline="") as file:
        blocks = blocks_of(file)
        block = next(blocks, "")
        above, delimiter, header = _find_header(block[:BLOCK], known_columns)
        body = "".join(io.StringIO(block, newline="").readlines()[above + 1 :])
        dialect, columns = _dialect(block[:BLOCK], above, delimiter), Columns(header, overflow_advice(delimiter))
        for _, cells, _ in csv_rows(chain([body], blocks), dialect, was_converted(block), above + 2):
            if any(map(str.strip, cells)) and [cell.lstrip("\ufeff").strip() for cell in cells] != header:
                yield columns.record(cells)


def _dialect(start: str, above: int, delimiter: str) -> Dialect:
    lines = io.StringIO(start, newline="").readlines()[above:]
    dialect: Dialect = {"delimiter": delimiter, "strict": True, "skipinitialspace": is_spaced(lines, delimiter)}
    try:
        deque(csv.reader(lines, **dialect), maxlen=0)
    except csv.Error:
        complete_lines = lines[: -1 if len(start) == BLOCK else None]
        if delimiter == "\t" and len({line.count("\t") for line in complete_lines if line.strip()}) == 1:
            dialect["quoting"] = csv.QUOTE_NONE
    return dialect


def _find_header(start: str, known_columns: Collection[str]) -> tuple[int, str, list[str]]:
    candidates = []
    for number, line in enumerate(re.split(r"\r\n|\r|\n", start, maxsplit=30)[:-1] or [start]):
        for delimiter in DELIMITERS:
            names = [name.strip() for name in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
            known, filled = len({*map(column_key, names)}.intersection(known_columns)), sum(map(bool, names))
            candidates.append(((known, min(filled, 2), -number, filled), (number, delimiter, names)))
    return max(candidates, key=lambda each: each[0])[1]
