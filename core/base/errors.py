"""Errors that are meant for the user. Each says what is wrong and how to fix it, and carries its exit code."""

from typing import ClassVar


class ScorewrightError(Exception):
    exit_code: ClassVar[int] = 1

    def __init__(self, problem: str, hint: str = "") -> None:
        super().__init__(problem)
        self.problem = problem
        self.hint = hint


class RunFailed(ScorewrightError):
    exit_code = 1


class BadInput(ScorewrightError):
    exit_code = 2


class NoResources(ScorewrightError):
    exit_code = 3


class Stopped(ScorewrightError):
    exit_code = 4


class Interrupted(ScorewrightError):
    exit_code = 130


def listing(problems: list[str], limit: int = 10) -> str:
    """Joins the first `limit` problems, one per line, and adds a count of the rest."""
    hidden = [f"... and {len(problems) - limit:,} more."] if len(problems) > limit else []
    return "\n".join(problems[:limit] + hidden)
