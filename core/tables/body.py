"""Turns the rows under a header into records, for CSV files and sheets alike. It follows a later header.

Reference: layouts > File formats > Titles, totals and headers

In a table, a title and blank rows are skipped. The header is one of the first 30 records that are not blank.

A row of totals, a count of the rows, a rule and a Markdown fence are skipped, and a note names the line of a total or a
count. A total comes last, has a name such as `Total` or `Average`, and has a blank, a formula or the number of rows
where the row above has text. With another number there, or among the rows, it is a broken row.

If a later header, as in joined files, has all the first one's names, in any order or case, the rows below are read by
it. A row that only resembles a header is refused, by its line.
"""

import re
import reprlib
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from core.rows.problems import RowProblem
from core.rows.values import as_number
from core.tables.cell_notes import is_noted
from core.tables.headers import NOTES, Header, column_key
from core.tables.text import FENCE, Record

# Leaves out what people put around a table's rows: rules, rows of totals, and the end of a Markdown fence.


Row = tuple[int, list[Any] | RowProblem, list[str]]
"""A row's number, its cells or what is wrong with it, and their stripped texts."""
TOTAL = (
    r"(grand |sub-?|overall )?total(s|e|t|es|aal)?|totaal|sum(me|ma|a)?|somme|gesamt(summe|ergebnis)?"
    r"|итого|всего|合計|合计|总计|総計|小计|小計|합계"
)
STATISTIC = re.compile(
    rf"({TOTAL}|average|avg|mean|median|count|anzahl|min|max)( (of )?(rows|records|items|prompts|score|rating))?\W*",
    re.I,
)
COUNT = re.compile(rf"({TOTAL})\W*\d*( ?(rows|records|items|prompts))?|\(?\d+ (rows?|records?)( \w+)?\)?\.?", re.I)
RULE = re.compile(r":?(-{3,}|={3,})[-=+|:]*")
LONGEST = 40


def without_margins(rows: Iterable[Row], is_fenced: bool, note: Callable[[int, str], object]) -> Iterator[Row]:
    """`is_fenced` says that a fence opens above the header. `note` gets the number of a row that is left out."""
    above: list[str] = []
    count, held, rows = 0, list[Row](), iter(rows)  # what is held is skipped if it comes last
    for row in rows:
        line, _, texts = row
        first = texts[0] or next(filter(None, texts))
        if len(first) <= LONGEST or first[0] in "-=":
            filled = list(filter(None, texts))
            if is_fenced and len(filled) == 1 and FENCE.fullmatch(first):
                if next(rows, None):
                    note(line, "the fence ends here, and all below it is skipped.")
                break
            if all(map(RULE.fullmatch, filled)) and (len(filled) > 1 or not count):
                continue
            if count and STATISTIC.fullmatch(first) and (figures := _figures(texts, first, above)):
                advice = "If it is a total, delete it. If it is a row, save the data as JSON Lines."
                doubt = RowProblem(
                    None, f"{reprlib.repr(first)} may be a total or a row. {advice}", fault="maybe_total"
                )
                held.append((line, doubt, texts))
                if any(
                    each and each[0] != "=" and as_number(each) != count for each in figures
                ):  # it may be a response
                    yield from held
                    held.clear()
                continue
            if count and len(filled) == 1 and (COUNT.fullmatch(first) or FENCE.fullmatch(first)):
                held.append(row)
                continue
        if held:
            yield from held
            count, held = count + len(held), []
        yield row
        above, count = texts, count + 1
    for line, _, texts in held:
        note(line, f"{reprlib.repr(next(filter(None, texts)))} is taken for a total or a footer, and skipped.")


def _figures(texts: list[str], name: str, above: list[str]) -> list[str]:
    """If a row has only a name and numbers: its cells that stand under text in the row above."""
    others = [(text, upper) for text, upper in zip(texts, above, strict=False) if text is not name]
    if not all(not text or text[0] == "=" or as_number(text.rstrip("%")) is not None for text, _ in others):
        return []
    return [text for text, upper in others if upper and as_number(upper) is None]


Warn = Callable[[str], object]
WORD = re.compile(r"[^\W\d][\w.-]*")
NAME = re.compile(r"[^.!,\n]{1,32}")
"""Votes may name columns too, but they stand beside sentences."""
# In joined files, a later file's byte order mark hides the quote that opens its first name.
QUOTED_AFTER_MARK = re.compile(r'^\ufeff"(.*)"$')


@dataclass(frozen=True)
class TableBody:
    header: Header
    known_columns: Collection[str]
    warn: Warn
    unit: str
    """What the numbers of the rows count, as messages name it."""
    overflow_advice: str

    def records(self, rows: Iterable[tuple[int, list[Any]]]) -> Iterator[tuple[int, Record | RowProblem]]:
        self._report_title()
        spelling = {column_key(name): name for name in self.header.names}
        names = {*self.header.keys, *self.known_columns}
        longest = 8 + max(map(len, (*names, *self.header.names)))
        columns, headers = ColumnNames(self.header.names, self.overflow_advice), {tuple(self.header.names)}
        for line, cells, texts in self._within_margins(rows):
            if isinstance(cells, RowProblem):
                yield line, RowProblem(None, f"on {self.unit} {line}, {cells}", fault="cell_count")
                continue
            found = names.intersection([column_key(text) for text in texts if 0 < len(text) <= longest])
            if not (found and not is_noted(self.header.names, cells) and self._is_header(line, texts, found)):
                yield line, columns.record(cells)
                continue
            texts = [text.lstrip("\ufeff").strip() for text in texts]
            later = [text if text in self.header.names else spelling.get(column_key(text), text) for text in texts]
            columns = ColumnNames(later, self.overflow_advice)
            if tuple(later) not in headers:
                headers.add(tuple(later))
                self.warn(f"{self.unit} {line}: this is another header, and the rows below it are read by its names.")

    def _within_margins(self, rows: Iterable[tuple[int, list[Any]]]) -> Iterator[Row]:
        if NOTES in self.header.names:  # Scorewright's own tables have only rows
            return _filled(rows)
        above = (cells for line, cells in self.header.parsing.items() if line < self.header.line and cells)
        is_fenced = sum(bool(FENCE.fullmatch(cells[0].strip())) for cells in above) % 2 == 1
        return without_margins(_filled(rows), is_fenced, lambda line, note: self.warn(f"{self.unit} {line}: {note}"))

    def _report_title(self) -> None:
        for line, cells in self.header.parsing.items():
            keys = set(map(column_key.__wrapped__, cells)) - {""}
            if line < self.header.line and (len(keys) > 1 or not keys.isdisjoint(self.known_columns)):
                self.warn(f"{self.unit} {self.header.line}: this is taken for the header, and all above it is skipped.")
                return

    def _is_header(self, line: int, texts: list[str], found: set[str]) -> bool:
        """Whether a row repeats the header's names. One that could be either a header or a row is refused."""
        keys, filled = self.header.keys, list(filter(None, texts))
        shared = found & keys
        if shared == keys and (len(keys) > 1 or len(found) == len(set(filled))):
            return True
        others = [it for it in filled if column_key(it) not in shared]
        if (shared and len(filled) == len(keys) > 2 and all("_" in it and WORD.fullmatch(it) for it in others)) or (
            len(found) > 1
            and (
                2 * len(shared) > min(len(keys), len(filled))
                or (len(self.header.known) > 1 and shared >= self.header.known and all(map(NAME.fullmatch, filled)))
                or (
                    2 * len(found) > len(filled) and all(WORD.fullmatch(it) or column_key(it) in found for it in filled)
                )
            )
        ):
            missing = ", ".join(name for name in self.header.names if name and column_key(name) not in found)
            raise RowProblem(
                None,
                f"{self.unit} {line} looks like a header, but lacks these columns of {self.unit} {self.header.line}: "
                f"{missing}. Keep one table in each file, with only a title above its header. If this is a row, save "
                "the data as JSON Lines.",
                fault="another_header",
            )
        return False


def _filled(rows: Iterable[tuple[int, list[Any]]]) -> Iterator[Row]:
    for line, cells in rows:
        texts = [cell.strip() if type(cell) is str else repr(cell) for cell in cells]
        if any(texts):
            if texts[0][:1] == "\ufeff":
                texts[0] = QUOTED_AFTER_MARK.sub(r"\1", texts[0]) or texts[0]
            yield line, cells, texts


class ColumnNames:
    """Names the cells of a row."""

    def __init__(self, names: list[str], overflow_advice: str) -> None:
        self._names, self._advice = names, overflow_advice
        self._named = max((index + 1 for index, name in enumerate(names) if name), default=0)
        self._is_plain = all(names) and len(set(names)) == len(names)

    def record(self, cells: list[Any]) -> Record | RowProblem:
        if self._is_plain and len(cells) == self._named:
            return dict(zip(self._names, cells, strict=True))
        if any(str(cell).strip() for cell in cells[self._named :]):
            return RowProblem(
                None, f"it has {len(cells)} cells, but the header has {self._named}. {self._advice}", fault="cell_count"
            )
        record: Record = {}
        for index, name in enumerate(self._names):
            value = cells[index] if index < len(cells) else None
            # pandas leaves its index unnamed
            if not name and value is not None and (text := str(value).strip()) and not text.isdecimal():
                name = f"column {index + 1}"
            if name and record.setdefault(name, value) != value:
                return RowProblem(name, "given twice, with different values.", fault="repeated_column")
        return record
