"""How slow work tells the user what it is doing, without knowing whether a terminal is there."""

from pathlib import Path
from typing import Any, Protocol

from trainer.job import append_line


class Reporter(Protocol):
    def stage(self, text: str) -> None:
        """What is being done now."""

    def note(self, text: str) -> None:
        """A fact that should stay on the screen."""


class EventReporter:
    """The supervisor's: it writes to a file, which the command in the terminal follows while it is there."""

    def __init__(self, events: Path) -> None:
        self._events = events

    def stage(self, text: str) -> None:
        print(text, flush=True)
        self.event("stage", text=text)

    def note(self, text: str) -> None:
        print(text, flush=True)
        self.event("note", text=text)

    def event(self, name: str, **content: Any) -> None:
        append_line(self._events, {"event": name, **content})


def gigabytes(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
