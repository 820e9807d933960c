"""Splits the steps to replay into segments that were each trained under one set of conditions."""

from dataclasses import dataclass, replace
from itertools import groupby

from core.recipe.schema import ComputeSection
from harness.receipts.record import Attempt, RunRecord


@dataclass(frozen=True)
class Segment:
    start_step: int
    last_step: int
    attempt: Attempt
    is_last: bool = False

    @property
    def compute(self) -> ComputeSection:
        """The attempt's compute settings, with the ranks of all its nodes placed on this machine."""
        recorded = ComputeSection.model_validate(self.attempt.compute)
        ranks = self.attempt.node_count * recorded.ranks_per_node
        return recorded.model_copy(update={"gpus" if recorded.gpus else "cpu_ranks": ranks})


def segments_of(record: RunRecord, start_step: int, last_step: int, by_source: bool) -> list[Segment]:
    """Groups consecutive steps that had the same hardware and settings and, with `by_source`, source.

    A step belongs to the last attempt that began before it, since a resume repeats every step after its checkpoint. An
    attempt that began at the final step only evaluated and exported, and gets a segment with no steps.
    """
    trained = [attempt for attempt in record.attempts if attempt.has_trained]
    conditions = {
        id(each): (each.execution, each.keep_best, each.source.sha256 if by_source else None) for each in trained
    }
    owners = [
        (step - 1, step, next(attempt for attempt in reversed(trained) if attempt.start_step < step))
        for step in range(start_step + 1, last_step + 1)
    ]
    if trained[-1].start_step == last_step == record.steps_planned:
        owners.append((last_step, last_step, trained[-1]))
    found = []
    for _, group in groupby(owners, lambda each: conditions[id(each[2])]):
        steps = list(group)
        found.append(Segment(steps[0][0], steps[-1][1], steps[0][2]))
    return [*found[:-1], replace(found[-1], is_last=True)]
