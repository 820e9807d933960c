"""The tables of `eval` and `compare`, which the terminal and the page both show."""

import re
import shutil
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from harness.report.terminal import echo, echo_table

HIGHER, LOWER = "higher is better", "lower is better"
WIDTH_IF_PIPED = 160
NAME_WIDTH = 26


@dataclass(frozen=True)
class Cell:
    text: str
    detail: str = ""
    """An interval, or which way is better."""
    warning: str = ""

    def __str__(self) -> str:
        return self.text + (f" ({self.detail})" if self.detail else "") + (" !" if self.warning else "")


Table = list[list[Cell]]
"""The first row has the headings, and each row starts with its name."""


@dataclass(frozen=True)
class Findings:
    """What `eval` says, in the order in which it is shown."""

    answer: Table
    caption: str
    warnings: list[str]
    comparisons: list[str]
    notes: list[str]
    details: dict[str, Table] = field(default_factory=dict)


def with_interval(value: float | None, interval: Sequence[float] | None, form: str, warning: str = "") -> Cell:
    if value is None:
        return Cell("-")
    return Cell(f"{value:{form}}", f"{interval[0]:{form}} to {interval[1]:{form}}" if interval else "", warning)


def short_names(names: Sequence[str]) -> list[str]:
    """Shortens the long names by the folders that they all start with, but no more than it takes to fit a column."""
    long, cut = {name for name in names if len(name) > NAME_WIDTH}, 0
    for words in zip(*(re.findall(r".*?[/,](?=.)", name) for name in long), strict=False):
        if len(set(words)) > 1 or max(map(len, long)) - cut + len("...") <= NAME_WIDTH:
            break
        cut += len(words[0])
    short = [f"...{name[cut:]}" if name in long and cut > len("...") else name for name in names]
    return short if len(set(short)) == len(set(names)) else list(names)


def echo_findings(findings: Findings, stderr: bool) -> None:
    echo("", stderr=True)
    echo_in_blocks(findings.answer, stderr)
    marks = {f"! {cell.warning}. " for row in findings.answer for cell in row if cell.warning}
    echo("".join(marks) + findings.caption, stderr)
    for lines in filter(None, (findings.comparisons, findings.notes)):
        echo("\n".join(["", *lines]), stderr)
    for table in findings.details.values():
        echo_in_blocks(table, stderr, gap=True)
    # Last, where the eye is when the command ends.
    for warning in findings.warnings:
        echo(f"\nwarning: {warning}", stderr=True)


def echo_in_blocks(table: Table, stderr: bool, gap: bool = False) -> None:
    """Prints the columns that fit the terminal, and then the next ones, each time with the rows' names."""
    headings = [[cell.text for cell in table[0]], [cell.detail for cell in table[0]]]
    rows = [*filter(any, headings), *([str(cell) for cell in row] for row in table[1:])]
    names, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    room = shutil.get_terminal_size((WIDTH_IF_PIPED, 0)).columns
    # Wrapping the rows' names is better than splitting the table.
    names = min(names, max(NAME_WIDTH, room - sum(width + 2 for width in widths)))
    for index, columns in enumerate(_blocks(widths, room - names)):
        if gap or index:
            echo("", stderr)
        lines = []
        for name, *cells in rows:
            first, *rest = textwrap.wrap(name, names, subsequent_indent="    ") or [""]
            lines += [[first, *(cells[column] for column in columns)], *([each, *[""] * len(columns)] for each in rest)]
        echo_table(filter(any, lines), stderr)


def _blocks(widths: list[int], room: int) -> Iterator[list[int]]:
    block: list[int] = []
    for column in range(len(widths)):
        if block and sum(widths[each] + 2 for each in (*block, column)) > room:
            yield block
            block = []
        block.append(column)
    yield block
