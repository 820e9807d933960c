"""Splits the steps to replay into segments that were each trained under one set of conditions."""

from dataclasses import dataclass
from itertools import groupby

from core.recipe.schema import ComputeSection
from harness.receipts.record import Attempt, RunRecord


@dataclass(frozen=True)
class Segment:
    start_step: int
    last_step: int
    attempt: Attempt

    @property
    def compute(self) -> ComputeSection:
        """The attempt's compute settings, with the ranks of all its nodes placed on this machine."""
        recorded = ComputeSection.model_validate(self.attempt.compute)
        ranks = self.attempt.node_count * recorded.ranks_per_node
        return recorded.model_copy(update={"gpus" if recorded.gpus else "cpu_ranks": ranks})


def segments_of(record: RunRecord, start_step: int, last_step: int) -> list[Segment]:
    """Groups consecutive steps that were trained on the same hardware, with the same execution settings.

    A step belongs to the last attempt that began before it, since a resume repeats every step after its checkpoint.
    """
    trained = [attempt for attempt in record.attempts if attempt.has_trained]
    conditions = {id(attempt): attempt.execution for attempt in trained}
    owners = (
        (step, next(attempt for attempt in reversed(trained) if attempt.start_step < step))
        for step in range(start_step + 1, last_step + 1)
    )
    found = []
    for _, group in groupby(owners, lambda each: conditions[id(each[1])]):
        steps = list(group)
        found.append(Segment(steps[0][0] - 1, steps[-1][0], steps[0][1]))
    return found
