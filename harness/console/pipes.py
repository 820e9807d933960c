"""What happens when the reader of our output has gone, as `head` does once it has its lines."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any, TextIO, cast

CLOSED_PIPE_EXIT = 141
"""What a shell reports for a command that SIGPIPE ended."""


def discard(stream: TextIO) -> None:
    """Sends a stream's output nowhere, so that flushing it cannot fail again."""
    with Path(os.devnull).open("wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


class _SurvivingStream:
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
