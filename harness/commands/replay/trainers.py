"""What a replay needs from the release that trains its segments."""

from dataclasses import dataclass
from typing import Protocol

from core.protocol.checkpoint import Checkpoint
from core.protocol.run_folder import RunFolder
from core.recipe.schema import Recipe
from harness.commands.replay.judge import Judge
from harness.commands.replay.segments import Segment


@dataclass(frozen=True)
class Start:
    """The checkpoint that a segment starts from, and the run folder that it lies in."""

    run: RunFolder
    checkpoint: Checkpoint


class SegmentTrainer(Protocol):
    def train(self, segment: Segment, recipe: Recipe, start: Start | None, run: RunFolder, judge: Judge) -> None:
        """Trains a segment in the new folder `run`, and stops at the first update that the judge finds different.

        Unless it is the last segment, it leaves a checkpoint of its last step.
        """
