"""Simulates one update on each requested rank, and reports its memory and communication."""

import copy

from transformers import AutoConfig

from core.protocol.events import Activity, emit
from core.protocol.job import RehearseJob
from core.protocol.rehearsal import Launches, RankUsage, RowSize, Usage
from core.rows.sample import Labels
from core.stored.run_folder import RunFolder
from trainer.algorithms.algorithm import algorithm_of
from trainer.algorithms.supervised import Supervised
from trainer.batching.batches import Rows
from trainer.rehearsal.fakes import FakeRanks, as_rank
from trainer.rehearsal.memory import MemoryTracker
from trainer.rehearsal.parts import MetaModelFactory, decoded_images, pack_of, start_engine
from trainer.rehearsal.rl_step import RlStep
from trainer.runtime.deepspeed_import import disable_deepspeed_ops


def rehearse(job: RehearseJob, run: RunFolder) -> None:
    disable_deepspeed_ops("cpu")
    usages = []
    for rank in job.rehearsal.passes:
        emit(run.events, Activity(text=f"Rehearsing rank {rank} of {job.rehearsal.ranks}"))
        usages.append(rehearse_rank(job, rank))
    Usage(ranks=usages).write(run.usage)


def rehearse_rank(job: RehearseJob, rank: int) -> RankUsage:
    # DPO's reference is only a few numbers per row, so its memory is negligible.
    recipe = job.recipe.changed("loss", reference_free=True)
    config, has_gpu = AutoConfig.for_model(**copy.deepcopy(job.rehearsal.config)), bool(recipe.compute.gpus)
    with as_rank(rank, job.rehearsal.ranks, recipe) as ranks:
        if job.rehearsal.rl:
            return RlStep(job, ranks, has_gpu).rehearse()
        algorithm = algorithm_of(job.kind)(recipe, MetaModelFactory(config, recipe, job.computation), ranks)
        assert isinstance(algorithm, Supervised)
        with MemoryTracker(has_gpu) as tracker:
            return _measure(job, algorithm, ranks, tracker)


def _measure(job: RehearseJob, algorithm: Supervised, ranks: FakeRanks, tracker: MemoryTracker) -> RankUsage:
    (model,), passes = algorithm.models.values(), job.rehearsal.passes[ranks.rank]
    engine = start_engine(model, job.recipe, ranks, tracker)
    engine.resume_after(1)  # allocates Adam's moments, which are in memory in every update but the first
    model.network.train(algorithm.has_dropout)
    tracker.host_peak = 0  # ignore ZeRO's setup, which flattens each group on the host before the moments exist
    tracker.use = "images"
    pixels = decoded_images(job.rehearsal, passes, model.module.config)
    tracker.launches, ranks.ring.sums_read = Launches(), 0
    for rows in passes:
        ranks.ring.sent, tracker.use, tracker.buffer_use = 0, "activations", None
        values = algorithm.values(pack_of(rows, job, pixels, model.network))
        loss = algorithm.loss_sum(values, Rows("train", range(len(rows)), [_labels(row) for row in rows]))
        tracker.use, tracker.buffer_use = "temporary", "gradients"
        engine.backward(loss)
    sent_in_pass = ranks.ring.sent
    engine.update(2, job.recipe.optimizer.lr)
    tracker.launches.syncs += ranks.ring.sums_read
    return RankUsage(
        rank=ranks.rank,
        at_peak=tracker.at_peak,
        host_bytes=tracker.host_peak,
        sent_in_pass=sent_in_pass,
        sent_in_step=ranks.ring.sent - sent_in_pass,
        launches=tracker.launches,
    )


def _labels(row: RowSize) -> Labels:
    count = len(row.suffixes)
    order = tuple(range(count))
    return Labels(order=order, ranks=order, harm=(0,) * count, target_tokens=row.predicted)
