"""Cuts the steps to replay into stretches that were each trained under one set of conditions."""

from dataclasses import dataclass
from itertools import groupby

from core.recipe.schema import ComputeSection
from harness.receipts.record import Leg, RunRecord


@dataclass(frozen=True)
class Stretch:
    start_step: int
    last_step: int
    leg: Leg

    @property
    def compute(self) -> ComputeSection:
        """The leg's, with the ranks of all its nodes on this one."""
        recorded = ComputeSection.model_validate(self.leg.compute)
        ranks = self.leg.node_count * recorded.ranks_per_node
        return recorded.model_copy(update={"gpus" if recorded.gpus else "cpu_ranks": ranks})


def stretches_of(record: RunRecord, start_step: int, last_step: int) -> list[Stretch]:
    """A step belongs to the last leg that began before it: a resume takes again whatever followed its checkpoint."""
    trained = [leg for leg in record.legs if leg.nodes[0].declared]
    conditions = {id(leg): leg.execution() for leg in trained}
    owners = (
        (step, next(leg for leg in reversed(trained) if leg.start_step < step))
        for step in range(start_step + 1, last_step + 1)
    )
    found = []
    for _, group in groupby(owners, lambda each: conditions[id(each[1])]):
        steps = list(group)
        found.append(Stretch(steps[0][0] - 1, steps[-1][0], steps[0][1]))
    return found
