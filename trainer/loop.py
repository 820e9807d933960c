"""The training loop."""

import time
from dataclasses import dataclass

import torch

from trainer.backbones.scorer import Scorer
from trainer.balancing import micro_batches
from trainer.batches import Batcher, MicroBatch, one_ahead
from trainer.checkpoints.saving import Checkpointer
from trainer.determinism import seed_step
from trainer.documents import FORMAT_VERSION
from trainer.engine import Engine, Update
from trainer.evaluation import Evaluator
from trainer.export import Exporter
from trainer.job import append_line
from trainer.lifetime import StopRequest
from trainer.objectives.ranking import Ranking
from trainer.ranks import Ranks
from trainer.run_folder import RunFolder
from trainer.schedule import Schedule


@dataclass(frozen=True)
class Training:
    scorer: Scorer
    objective: Ranking
    engine: Engine
    batcher: Batcher
    evaluator: Evaluator
    checkpointer: Checkpointer
    exporter: Exporter
    schedule: Schedule
    ranks: Ranks
    run: RunFolder
    stop: StopRequest


def train(training: Training, steps_done: int) -> bool:
    """False if it was asked to stop before the end."""
    schedule, checkpointer = training.schedule, training.checkpointer
    training.scorer.train()
    if steps_done in (0, schedule.steps):
        _evaluate(training, steps_done)
    started = time.perf_counter()
    steps = range(steps_done + 1, schedule.steps + 1)
    for step, batches in one_ahead(lambda step: _own_batches(training, step), steps):
        update = _take_step(training, step, batches)
        if training.ranks.is_first:
            _record(training, step, update, time.perf_counter() - started)
        is_best = schedule.evaluates_after(step) and _evaluate(training, step)
        # Files, signals and clocks look different from each rank, so the ranks settle on one answer.
        votes = torch.tensor([training.stop.is_made(), checkpointer.is_time()], dtype=torch.int32)
        is_asked_to_stop, is_time = training.ranks.sum(votes).tolist()
        is_stopping = is_asked_to_stop and step < schedule.steps
        # With each best model, so that no resume goes back to before the one on disk.
        if is_stopping or is_time or is_best or checkpointer.is_scheduled(step):
            checkpointer.save(step, training.evaluator.history, is_stopping)
        if is_stopping:
            return False
        started = time.perf_counter()
    return True


def _evaluate(training: Training, step: int) -> bool:
    """Whether this step became best-model/."""
    schedule, evaluator = training.schedule, training.evaluator
    evaluator.evaluate(training.scorer, step, step / schedule.steps_per_epoch)
    epochs = [
        each
        for each in evaluator.history
        if each.step and (schedule.ends_epoch(each.step) or each.step == schedule.steps)
    ]
    best = max(epochs, key=lambda each: each.accuracy, default=None)
    is_best = schedule.recipe.checkpoint.keep_best and best is not None and best.step == step
    if is_best and training.ranks.is_first:
        with training.ranks.heartbeat.on_disk():
            training.exporter.export(training.run.best_model, step, best)
    return is_best


def _own_batches(training: Training, step: int) -> list[MicroBatch]:
    schedule, batcher, ranks = training.schedule, training.batcher, training.ranks
    most_tokens = schedule.recipe.compute.micro_batch_tokens
    dealt = micro_batches(schedule.rows_of(step), batcher.examples.packed_lengths, ranks.count, most_tokens)
    return [batcher.micro_batch(rows) for rows in dealt[ranks.rank]]


def _take_step(training: Training, step: int, batches: list[MicroBatch]) -> Update:
    schedule, objective = training.schedule, training.objective
    seed_step(schedule.recipe.train.seed, step, training.ranks.rank)
    count = objective.count([training.batcher.examples.row(row).labels for row in schedule.rows_of(step)])
    for batch in batches:
        scores = training.scorer(batch.pack.to(training.ranks.device))
        training.engine.backward(objective.loss_sum(scores, batch.labels) / count, is_last=batch is batches[-1])
    return training.engine.update(step, schedule.learning_rate(step))


def _record(training: Training, step: int, update: Update, seconds: float) -> None:
    schedule = training.schedule
    rows = schedule.rows_of(step)
    tokens = sum(training.batcher.examples.packed_lengths[row] for row in rows)
    metrics = {
        "step": step,
        "epoch": schedule.epoch_of(step),
        "loss": update.loss,
        "lr": schedule.learning_rate(step),
        "grad_norm": update.grad_norm,
        "rows": len(rows),
        "tokens": tokens,
        "seconds": round(seconds, 4),
        "rows_per_second": round(len(rows) / seconds, 3),
        "tokens_per_second": round(tokens / seconds, 1),
    }
    append_line(training.run.metrics, {"format_version": FORMAT_VERSION, **metrics})
    append_line(training.run.events, {"event": "step", "steps": schedule.steps, **metrics})
