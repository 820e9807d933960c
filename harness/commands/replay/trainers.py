"""What a replay needs from the release that trains its segments."""

from typing import Protocol

from core.protocol.run_folder import RunFolder
from core.recipe.schema import Recipe
from harness.commands.replay.judge import Judge
from harness.commands.replay.segments import Segment
from harness.commands.replay.start import Start


class SegmentTrainer(Protocol):
    def train(self, segment: Segment, recipe: Recipe, start: Start | None, run: RunFolder, judge: Judge) -> None:
        """Trains a segment in the new folder `run`, and stops at the first update that the judge finds different.

        Unless it is the last segment, it leaves a checkpoint of its last step.
        """
