"""Terminal output. Control characters are escaped, so text from files and models cannot control the terminal."""

import json
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from core.base.errors import ScorewrightError

CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    return CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def echo(text: str, stderr: bool = False) -> None:
    """Prints a line. Results belong on stdout; set `stderr` for everything else."""
    print(printable(text), file=sys.stderr if stderr else sys.stdout, flush=True)


def echo_json(document: Any) -> None:
    print(json.dumps(document, indent=2), flush=True)


def table_lines(rows: Iterable[Sequence[object]]) -> list[str]:
    cells = [[printable(str(cell)).replace("\n", " ") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in cells]


def echo_table(rows: Iterable[Sequence[object]], stderr: bool = False) -> None:
    for line in table_lines(rows):
        echo(line, stderr)


def echo_error(error: ScorewrightError) -> None:
    lines = [*error.problem.split("\n"), *filter(None, error.hint.split("\n"))]
    echo("error: " + "\n       ".join(lines), stderr=True)


def short_path(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


class PlainReporter:
    def stage(self, text: str) -> None:
        echo(text, stderr=True)

    note = stage
