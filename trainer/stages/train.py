"""Runs one training rank: it joins the process group, loads the models, trains and exports."""

from functools import partial

import torch

from core.protocol.events import Activity, emit
from core.protocol.job import TrainJob
from core.stored.checkpoint import folder_of
from trainer.algorithms.algorithm import algorithm_of
from trainer.algorithms.rl_factory import RlFromPretrained
from trainer.attention.selection import choose_kernel
from trainer.engine.holding import whole_shape
from trainer.export.export import Exporter
from trainer.models.backbones.elementwise_selection import choose_elementwise
from trainer.models.factory import FromPretrained, ModelFactory
from trainer.models.pretrained import Pretrained, open_pretrained
from trainer.runtime.context import RankContext
from trainer.runtime.deepspeed_import import disable_deepspeed_ops
from trainer.runtime.pinning import PINNED
from trainer.runtime.ranks import Ranks, configure_torch, join_ranks, observe
from trainer.training.checkpointer import Checkpointer, ReplayCheckpointer
from trainer.training.evaluation import Evaluator
from trainer.training.loader import Loader, PromptLoader
from trainer.training.loop import Loop
from trainer.training.state import TrainingState


def run_rank(context: RankContext[TrainJob]) -> None:
    job, run = context.job, context.run
    disable_deepspeed_ops("cuda" if job.gpu_uuids else "cpu")
    configure_torch(job.recipe.compute)
    ranks = join_ranks(job, context.heartbeat)
    kernel = choose_kernel(job.recipe, ranks.device, context.notes(True))
    elementwise = choose_elementwise(job.recipe, ranks.device, context.notes(True))
    loop = build_loop(context, ranks)
    state, schedule = loop.state, loop.loader.schedule
    is_ready = state.algorithm.prepare(context, schedule, loop.loader)
    if is_ready and job.start_step:
        checkpoint = context.inputs / "checkpoint" if job.replay else folder_of(run.checkpoints, job.start_step)
        state.restore(checkpoint, job.checkpoint_hashes)
    observing = partial(observe, job, run, ranks, state.parameters, kernel, elementwise)
    observing(state.algorithm.decoding)
    is_done = is_ready and loop.train()
    observing(state.algorithm.decoding)
    if not is_done:
        torch.distributed.destroy_process_group()
        run.stop_confirmation.touch()
        return
    if not ranks.lockstep.is_needed:
        torch.distributed.destroy_process_group()  # the other ranks need not wait for the export
    if ranks.is_first:
        emit(run.events, Activity(text="Saving the model"))
        with context.heartbeat.disk_io():
            evaluation = state.evaluations[-1] if state.evaluations else None
            loop.exporter.export(run.model, schedule.steps, evaluation, state.algorithm.faults)
    if ranks.lockstep.is_needed:
        ranks.meet()
        torch.distributed.destroy_process_group()
    observing(state.algorithm.decoding)  # so that the peak memory covers the export


def build_loop(context: RankContext[TrainJob], ranks: Ranks) -> Loop:
    job, run, recipe = context.job, context.run, context.job.recipe
    with ranks.heartbeat.disk_io(), job.guard(context.inputs, "model"):
        pretrained = open_pretrained(context.inputs / "model", recipe.model, job.computation)
        algorithm = algorithm_of(job.kind)(recipe, _factory(context, pretrained, ranks), ranks)
    with ranks.heartbeat.disk_io(), job.guard(context.inputs, "tokens", "sft-tokens") as tokens:
        loader = (PromptLoader if job.kind.is_rl else Loader)(context.inputs, pretrained, recipe, ranks)
    ranks.heartbeat.mark()
    exported = algorithm.models[algorithm.trained_roles[0]]
    export_bytes = recipe.exported_weight_bytes * sum(
        whole_shape(each).numel() for unit in exported.units for each in unit
    )
    state = TrainingState(algorithm, loader.schedule)
    if PINNED.fault:
        slower = f"rank {ranks.rank} copies to and from its GPU more slowly"
        context.notes(True)(f"warning: {slower}, as it could not use pinned memory: {PINNED.fault}")
    checkpointer = (ReplayCheckpointer if job.replay else Checkpointer)(
        job, run, ranks, loader.schedule, state, export_bytes
    )
    exporter = Exporter(job, run, pretrained, exported, context.notes(True))
    cost_models = [each.error_rates for part in job.signals.values() if part.ensemble.is_cost for each in part.members]
    evaluator = Evaluator(state, loader, run, cost_models or None)
    return Loop(context, ranks, state, loader, evaluator, checkpointer, exporter, tokens)


def _factory(context: RankContext[TrainJob], pretrained: Pretrained, ranks: Ranks) -> ModelFactory:
    job, note = context.job, context.notes(ranks.is_first)
    common = pretrained, job.recipe, ranks.device, note, job.kind, ranks if job.recipe.compute.is_sharded else None
    if job.kind.is_rl:
        return RlFromPretrained(*common, job=job, run=context.run, inputs=context.inputs)
    return FromPretrained(*common)
