"""How slow work tells the user what it is doing, without knowing whether a terminal is there."""

import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from core.protocol.job import append_line
from harness.console.terminal import printable


class Reporter(Protocol):
    def stage(self, text: str) -> None:
        """What is being done now."""

    def note(self, text: str) -> None:
        """A fact that should stay on the screen."""


class QuietReporter:
    def stage(self, text: str) -> None:
        pass

    note = stage


class StagesOnly:
    """For a first look at an input, whose notes come later. Its downloads and waits are shown now."""

    def __init__(self, reporter: Reporter) -> None:
        self.stage = reporter.stage

    def note(self, text: str) -> None:
        pass


class EventReporter:
    """The supervisor's: it writes to a file, which the command in the terminal follows while it is there."""

    def __init__(self, events: Path) -> None:
        self._events = events

    def stage(self, text: str) -> None:
        self.log(text)
        self.event("stage", text=text)

    def note(self, text: str) -> None:
        self.log(text)
        self.event("note", text=text)

    # A full disk must not keep the supervisor from its receipt, or from releasing the GPUs.

    def log(self, text: str) -> None:
        with suppress(OSError):
            os.write(sys.stdout.fileno(), f"{printable(text)}\n".encode())

    def event(self, name: str, **content: Any) -> None:
        with suppress(OSError):
            append_line(self._events, {"event": name, **content})


def byte_size(count: float) -> str:
    unit, size = ("GB", 1e9) if count >= 1e9 else ("MB", 1e6) if count >= 1e6 else ("kB", 1e3)
    return f"{count / size:,.1f} {unit}"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
