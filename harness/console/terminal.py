"""All that reaches the user's screen. Text from files and models is shown, and never obeyed."""

import json
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from core.base.errors import ScorewrightError

CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    return CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def say(text: str, aside: bool = False) -> None:
    """Results go to stdout, and everything else (`aside`) to stderr."""
    print(printable(text), file=sys.stderr if aside else sys.stdout, flush=True)


def say_json(document: Any) -> None:
    print(json.dumps(document, indent=2), flush=True)


def say_table(rows: Iterable[Sequence[object]], aside: bool = False) -> None:
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        say("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip(), aside)


def say_error(error: ScorewrightError) -> None:
    lines = [*error.problem.split("\n"), *filter(None, error.mend.split("\n"))]
    say("error: " + "\n       ".join(lines), aside=True)


class PlainReporter:
    def stage(self, text: str) -> None:
        say(text, aside=True)

    note = stage
