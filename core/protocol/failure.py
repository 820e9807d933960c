"""The records in which errors pass between processes."""

import signal as signals
from typing import Literal, Self

from pydantic import BaseModel

from core.base.documents import Document
from core.base.errors import ScorewrightError

FULL_DISK_EXIT_CODE = 28
"""The trainer's exit code when the disk is too full even to write its `Failure`."""

FailureCause = Literal["known", "crash", "hang", "signal", "lost_peer"]
"""`known` is an error that the trainer can explain. It would recur after a restart."""


class ErrorRecord(BaseModel):
    exit_code: int = 1
    problem: str
    hint: str = ""

    @classmethod
    def of(cls, error: ScorewrightError) -> Self:
        return cls(exit_code=error.exit_code, problem=error.problem, hint=error.hint)

    def as_error(self, prefix: str = "") -> ScorewrightError:
        classes = {each.exit_code: each for each in ScorewrightError.__subclasses__()}
        return classes[self.exit_code](prefix + self.problem, self.hint)


class Failure(Document):
    """Why one of the trainer's processes ended."""

    time: float
    rank: int | None
    cause: FailureCause
    error: ErrorRecord
    signal: int | None = None

    @property
    def is_consequence(self) -> bool:
        """Whether this failure was caused by another rank's. torchrun ends the surviving ranks with SIGTERM."""
        return self.cause == "lost_peer" or self.signal == signals.SIGTERM
