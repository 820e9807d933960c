"""The context that a rank is given when it starts."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from core.protocol.events import Note, emit
from core.protocol.job import RankJob
from core.stored.run_folder import RunFolder
from trainer.runtime.heartbeat import Heartbeat
from trainer.runtime.process import StopRequest

OwnJob = TypeVar("OwnJob", bound=RankJob, covariant=True)


@dataclass(frozen=True)
class RankContext(Generic[OwnJob]):
    job: OwnJob
    run: RunFolder
    inputs: Path
    """The read-only folder in which the runtime has put each input under its name: model, data, tokens and so on."""
    heartbeat: Heartbeat
    stop: StopRequest

    def notes(self, is_shown: bool) -> Callable[[str], None]:
        """Returns a function that shows the user a note. Of the ranks that have the same one, only one shows it."""
        return lambda text: emit(self.run.events, Note(text=text)) if is_shown else None
