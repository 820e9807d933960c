"""The context that a rank is given when it starts."""

from dataclasses import dataclass
from pathlib import Path

from core.protocol.job import Job
from core.protocol.run_folder import RunFolder
from trainer.runtime.heartbeat import Heartbeat
from trainer.runtime.stop import StopRequest


@dataclass(frozen=True)
class RankContext:
    job: Job
    run: RunFolder
    inputs: Path
    """The read-only folder in which the runtime has put each input under its name: model, data, tokens and so on."""
    heartbeat: Heartbeat
    stop: StopRequest
