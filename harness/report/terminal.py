"""Lines for the terminal, and words for counts, sizes and durations.

Control characters are escaped, so text from files and models cannot control the terminal.
"""

import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any, TextIO, cast

from core.base.errors import ScorewrightError

CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
CLOSED_PIPE_EXIT = 141
"""What a shell reports for a command that SIGPIPE ended."""


def printable(text: str) -> str:
    return CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def echo(text: str, stderr: bool = False) -> None:
    """Prints a line. Results belong on stdout; set `stderr` for everything else."""
    # In one write, or two threads' lines could run together.
    print(f"{printable(text)}\n", end="", file=sys.stderr if stderr else sys.stdout, flush=True)


def echo_json(document: Any) -> None:
    print(json.dumps(document, indent=2), flush=True)


def confirm(question: str) -> bool:
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    answer = sys.stdin.readline()
    if not (answer and sys.stdin.isatty()):
        echo("", stderr=True)
    return answer.strip().lower() in ("y", "yes")


def echo_error(error: ScorewrightError) -> None:
    lines = [*error.problem.split("\n"), *filter(None, error.hint.split("\n"))]
    echo("error: " + "\n       ".join(lines), stderr=True)


def short_path(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


class PlainReporter:
    def stage(self, text: str) -> None:
        echo(text, stderr=True)

    note = stage


def byte_size(count: float) -> str:
    unit, size = ("GB", 1e9) if count >= 1e9 else ("MB", 1e6) if count >= 1e6 else ("kB", 1e3)
    return f"{count / size:,.1f} {unit}"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min {seconds} s" if minutes else f"{seconds} s"


def figure(value: object, form: str = ".4g") -> str:
    """Words a value of any type. `form` is for a float."""
    if isinstance(value, float):
        return f"{value:{form}}"
    return "-" if value is None else f"{value:,}" if type(value) is int else str(value)


def discard(stream: TextIO) -> None:
    """Sends a stream's output nowhere, so that flushing it cannot fail again."""
    with Path(os.devnull).open("wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


class _SurvivingStream:
    """Outlives its reader, which may go as `head` does once it has its lines."""

    def __init__(self, stream: TextIO, notice: str | None) -> None:
        self._stream, self._notice = stream, notice

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._surviving():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._surviving():
            self._stream.flush()

    @contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except BrokenPipeError:
            discard(self._stream)
            if self._notice:
                with suppress(OSError):  # there may be no terminal
                    Path("/dev/tty").write_text(f"{self._notice}\n")


@contextmanager
def surviving_closed_pipes(notice: str) -> Iterator[None]:
    """Lets a command go on to its end, and its own exit code. If stderr closes, the terminal is shown `notice`."""
    stdout, stderr = _SurvivingStream(sys.stdout, None), _SurvivingStream(sys.stderr, notice)
    with redirect_stdout(cast(TextIO, stdout)), redirect_stderr(cast(TextIO, stderr)):
        yield
