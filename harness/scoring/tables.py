"""The tables of `eval`, which the terminal and the page both show."""

import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import takewhile

from harness.console.terminal import echo, echo_table

HIGHER, LOWER = "higher is better", "lower is better"
WIDTH_IF_PIPED = 160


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
    """Removes the folders that all the paths among the names share."""
    paths = {name for name in names if "/" in name.rstrip("/")}
    folders = zip(*(path.rstrip("/").split("/")[:-1] for path in paths), strict=False)
    shared = "".join(f"{same[0]}/" for same in takewhile(lambda each: len(set(each)) == 1, folders))
    short = [name.removeprefix(shared) if len(paths) > 1 and shared != "/" else name for name in names]
    return short if len(set(short)) == len(set(names)) else list(names)


def echo_findings(findings: Findings, stderr: bool) -> None:
    echo("", stderr=True)
    _echo_in_blocks(findings.answer, stderr)
    echo(findings.caption, stderr)
    for lines in filter(None, (findings.comparisons, findings.notes)):
        echo("\n".join(["", *lines]), stderr)
    for table in findings.details.values():
        _echo_in_blocks(table, stderr, gap=True)
    # Last, where the eye is when the command ends.
    for warning in findings.warnings:
        echo(f"\nwarning: {warning}", stderr=True)


def _echo_in_blocks(table: Table, stderr: bool, gap: bool = False) -> None:
    """Prints the columns that fit the terminal, and then the next ones, each time with the rows' names."""
    rows = [[str(cell) for cell in row] for row in table[1:]]
    headings = [[cell.text for cell in table[0]], [cell.detail for cell in table[0]]]
    rows = [*filter(any, headings), *rows]
    for index, columns in enumerate(_blocks([max(map(len, column)) + 2 for column in zip(*rows, strict=True)])):
        if gap or index:
            echo("", stderr)
        block = ([row[0], *(row[column] for column in columns)] for row in rows)
        echo_table(filter(any, block), stderr)


def _blocks(widths: list[int]) -> Iterator[list[int]]:
    room, block = shutil.get_terminal_size((WIDTH_IF_PIPED, 0)).columns + 2 - widths[0], list[int]()
    for column in range(1, len(widths)):
        if block and sum(widths[each] for each in (*block, column)) > room:
            yield block
            block = []
        block.append(column)
    yield block
