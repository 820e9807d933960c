"""DPO's reference log-probabilities: computed once, by the untrained network, and then kept by the harness."""

from pathlib import Path

import torch

from core.base.documents import Document
from core.base.errors import RunFailed
from core.protocol.job import append_line
from trainer.loader.batches import Outputs, prefetch
from trainer.training.loop import Training

FILE_NAME = "reference.json"
PROGRESS_LINES = 20


class Reference(Document):
    train: dict[int, tuple[float, ...]]
    eval: dict[int, tuple[float, ...]]


def fill_reference(training: Training, cached: Path) -> bool:
    """False if it was asked to stop. Nodes have caches of their own, so all compute unless all have it."""
    ranks, run = training.ranks, training.run
    if ranks.sum(torch.tensor(int(cached.exists()))) == ranks.count:
        reference = Reference.read(cached / FILE_NAME)
    elif (computed := _compute(training)) is None:
        return False
    else:
        reference = computed
        if (
            not training.checkpointer.job.last_step
            and ranks.rank % training.schedule.recipe.compute.ranks_per_node == 0
        ):
            run.reference.mkdir(exist_ok=True)
            reference.write(run.reference / FILE_NAME)
    training.batcher.reference.update(reference.train)
    training.evaluator.batcher.reference.update(reference.eval)
    return True


@torch.no_grad()
def _compute(training: Training) -> Reference | None:
    """In the first epoch's own micro-batches, so that the first update meets the same rounding and a loss of ln 2."""
    schedule, ranks, network = training.schedule, training.ranks, training.network.eval()
    job = training.checkpointer.job
    steps = list(range(1, min(schedule.steps, schedule.steps_per_epoch) + 1))
    if job.last_step:  # a replay needs only the batches that hold its own rows
        needed = {row for step in range(job.start_step, job.last_step) for row in schedule.rows_of(step + 1)}
        steps = [step for step in steps if needed.intersection(schedule.rows_of(step))]
    found: dict[int, tuple[float, ...]] = {}
    for done, (step, batches) in enumerate(prefetch(training.own_batches, steps)):
        if ranks.is_first and done % max(PROGRESS_LINES, len(steps) // PROGRESS_LINES) == 0:
            text = f"Computing the reference's log-probabilities, once: batch {done + 1:,} of {len(steps):,}"
            append_line(training.run.events, {"event": "stage", "text": text})
        rows = schedule.rows_of(step)
        outputs = Outputs(rows, [training.batcher.labels(row) for row in rows], ranks)
        for batch in batches:
            outputs.add(batch, network(batch.pack.to(ranks.device)))
        if not (gathered := outputs.gathered()).isfinite().all():
            raise RunFailed("the reference's log-probabilities are not finite.", "Look for NaN in the base weights.")
        found |= outputs.by_row(gathered)
        if ranks.sum(torch.tensor(int(training.stop.is_made()))):
            return None
    if len(training.evaluator.batcher.examples) == 0 or job.last_step not in (None, schedule.steps):
        return Reference(train=found, eval={})
    if ranks.is_first:
        append_line(training.run.events, {"event": "stage", "text": "Computing those of the held-out rows"})
    held_out = training.evaluator.outputs(network)  # a stop here would discard the training rows' too
    assert held_out is not None
    return Reference(train=found, eval=held_out.by_row(held_out.gathered()))
