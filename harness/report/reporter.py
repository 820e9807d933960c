"""Reporters let slow operations show their progress without knowing whether a terminal is attached."""

import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from core.protocol.events import Activity, Event, Note, emit
from harness.report.terminal import echo, printable


class Reporter(Protocol):
    def stage(self, text: str) -> None:
        """Announces the current activity."""

    def note(self, text: str) -> None:
        """Shows a message that should stay on the screen."""


class QuietReporter:
    def stage(self, text: str) -> None:
        pass

    note = stage


class StagesOnly:
    """Forwards stages, such as downloads and waits, but drops notes. For an input that will be opened again."""

    def __init__(self, reporter: Reporter) -> None:
        self.stage = reporter.stage

    def note(self, text: str) -> None:
        pass


class OnceReporter:
    """Drops a note that it has shown before. For the same work done for several runs."""

    def __init__(self, reporter: Reporter) -> None:
        self.stage, self._note, self._shown = reporter.stage, reporter.note, set[str]()

    def note(self, text: str) -> None:
        if text not in self._shown:
            self._shown.add(text)
            self._note(text)


class EventReporter:
    """The supervisor's reporter. It writes events to a file, which the foreground command follows while attached."""

    def __init__(self, events: Path) -> None:
        self._events = events

    def stage(self, text: str) -> None:
        self.log(text)
        self.event(Activity(text=text))

    def note(self, text: str) -> None:
        self.log(text)
        self.event(Note(text=text))

    # Write errors are ignored: a full disk must not stop the supervisor from saving the receipt or releasing the GPUs.

    def log(self, text: str) -> None:
        with suppress(OSError):
            os.write(sys.stdout.fileno(), f"{printable(text)}\n".encode())

    def event(self, event: Event) -> None:
        with suppress(OSError):
            emit(self._events, event)


class TerminalReporter(EventReporter):
    """Prints to stderr and writes no events. For commands that run in the foreground."""

    def __init__(self) -> None:
        pass

    def log(self, text: str) -> None:
        echo(text, stderr=True)

    def event(self, event: Event) -> None:
        pass
