"""How slow work tells the user what it is doing, without knowing whether a terminal is there."""

import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from core.protocol.events import Activity, Event, Note, emit
from harness.console.terminal import echo, printable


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
        self.event(Activity(text=text))

    def note(self, text: str) -> None:
        self.log(text)
        self.event(Note(text=text))

    # A full disk must not keep the supervisor from its receipt, or from releasing the GPUs.

    def log(self, text: str) -> None:
        with suppress(OSError):
            os.write(sys.stdout.fileno(), f"{printable(text)}\n".encode())

    def event(self, event: Event) -> None:
        with suppress(OSError):
            emit(self._events, event)


class PlainReporter:
    def stage(self, text: str) -> None:
        echo(text, stderr=True)

    note = stage


class TerminalReporter(EventReporter):
    """For a command that stays in the terminal. It prints, and writes no events."""

    def __init__(self) -> None:
        pass

    def log(self, text: str) -> None:
        echo(text, stderr=True)

    def event(self, event: Event) -> None:
        pass
