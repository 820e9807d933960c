"""One rank's life: join the others, load, train, export."""

from functools import partial
from pathlib import Path

import torch

from core.data.examples import Examples
from core.data.images import STORE_NAME
from core.data.schedule import Schedule
from core.protocol.checkpoint import STATE, CheckpointState, folder_of
from core.protocol.job import SPLITS, Job, append_line
from core.protocol.run_folder import RunFolder
from trainer.algorithms.registry import objective_of
from trainer.engine.shards import read_shards
from trainer.engine.zero import Engine
from trainer.loader.batches import Batcher
from trainer.models.export import Exporter
from trainer.models.family import open_family
from trainer.models.loading import load_for_training
from trainer.runtime.deepspeed_import import tame_deepspeed
from trainer.runtime.determinism import configure_torch
from trainer.runtime.heartbeat import Heartbeat
from trainer.runtime.lifetime import StopRequest
from trainer.runtime.observation import observe
from trainer.runtime.ranks import Ranks, join_ranks
from trainer.training.checkpointer import Checkpointer
from trainer.training.evaluation import Evaluator
from trainer.training.loop import Training, train
from trainer.training.reference import fill_reference


def run_rank(job: Job, run: RunFolder, inputs: Path, heartbeat: Heartbeat, stop: StopRequest) -> None:
    tame_deepspeed("cuda" if job.gpu_uuids else "cpu")
    configure_torch(job.recipe.compute)
    ranks = join_ranks(job, heartbeat)
    training = _set_up(job, run, inputs, ranks, stop)
    # Before a checkpoint is restored, the network is the reference.
    is_ready = not training.objective.needs_reference or fill_reference(training, inputs / "reference")
    if is_ready and job.start_step:
        _restore(training, inputs / "checkpoint" if job.last_step else folder_of(run.checkpoints, job.start_step))
    observe(job, run, ranks, training.checkpointer.parameters)
    is_done = is_ready and train(training, job.start_step, job.last_step)
    observe(job, run, ranks, training.checkpointer.parameters)
    torch.distributed.destroy_process_group()
    if not is_done:
        run.stop_confirmation.touch()
    elif ranks.is_first:
        append_line(run.events, {"event": "stage", "text": "Saving the model"})
        with heartbeat.on_disk():
            training.exporter.export(run.model, training.schedule.steps, training.evaluator.latest)


def _set_up(job: Job, run: RunFolder, inputs: Path, ranks: Ranks, stop: StopRequest) -> Training:
    recipe = job.recipe
    with ranks.heartbeat.on_disk():
        family = open_family(inputs / "model", recipe.model)
        network = load_for_training(family, job.kind, recipe, ranks.device)
    training_rows, evaluation_rows = (
        Batcher(Examples(inputs / "tokens" / f"{split}.arrow"), family, inputs / "data" / STORE_NAME)
        for split in SPLITS
    )
    objective = objective_of(job.kind, recipe.loss)
    schedule = Schedule(recipe, len(training_rows.examples))
    ranks.heartbeat.mark()
    engine = Engine(network, recipe, ranks)
    names = family.trained_parameter_names(network)
    checkpointer = Checkpointer(
        job,
        run,
        ranks,
        schedule,
        shares=partial(engine.shares, names),
        parameters=sum(parameter.numel() for parameter in names),
        export_bytes=sum(parameter.nbytes for parameter in family.model.parameters()),
    )
    return Training(
        network=network,
        objective=objective,
        engine=engine,
        batcher=training_rows,
        evaluator=Evaluator(evaluation_rows, objective, ranks, run, recipe.compute.micro_batch_tokens),
        checkpointer=checkpointer,
        exporter=Exporter(job, run, family, network),
        schedule=schedule,
        ranks=ranks,
        run=run,
        stop=stop,
    )


def _restore(training: Training, folder: Path) -> None:
    state = CheckpointState.read(folder / STATE)
    with training.ranks.heartbeat.on_disk():
        read_shards(training.checkpointer.shares(), folder)
    training.ranks.heartbeat.mark()
    training.engine.continue_after(state.step)
    training.evaluator.history = state.evaluations
