"""The training loop."""

import time
from dataclasses import dataclass

import torch

from core.base.documents import FORMAT_VERSION
from core.data.schedule import Schedule
from core.protocol.job import append_line
from core.protocol.run_folder import RunFolder
from trainer.algorithms.base import Objective
from trainer.engine.fingerprints import batch_digest
from trainer.engine.zero import Engine, Update
from trainer.loader.batches import Batcher, MicroBatch, Outputs, prefetch
from trainer.models.export import Exporter
from trainer.models.networks import Network
from trainer.runtime.determinism import seed_step
from trainer.runtime.lifetime import StopRequest
from trainer.runtime.ranks import Ranks
from trainer.training.checkpointer import Checkpointer
from trainer.training.evaluation import Evaluator


@dataclass(frozen=True)
class Training:
    network: Network
    objective: Objective
    engine: Engine
    batcher: Batcher
    evaluator: Evaluator
    checkpointer: Checkpointer
    exporter: Exporter
    schedule: Schedule
    ranks: Ranks
    run: RunFolder
    stop: StopRequest

    def own_batches(self, step: int) -> list[MicroBatch]:
        max_tokens = self.schedule.recipe.compute.micro_batch_tokens
        return self.batcher.shard_of_update(self.schedule.rows_of(step), self.ranks, max_tokens)


def train(training: Training, steps_done: int, replays_until: int | None = None) -> bool:
    """False if it stopped before the end."""
    schedule, checkpointer = training.schedule, training.checkpointer
    training.network.train(training.objective.has_dropout)
    if _starts_by_evaluating(training, steps_done, bool(replays_until)) and not _evaluate(training, steps_done):
        return False
    started = time.perf_counter()
    for step, batches in prefetch(training.own_batches, range(steps_done + 1, schedule.steps + 1)):
        update, figures = _take_step(training, step, batches)
        if training.ranks.is_first:
            _record(training, step, update, figures, time.perf_counter() - started)
        # Files, signals and clocks look different from each rank, so the ranks settle on one answer.
        votes = torch.tensor([training.stop.is_made(), checkpointer.is_time()], dtype=torch.int32)
        is_asked_to_stop, is_time = training.ranks.sum(votes).tolist()
        is_stopping = (is_asked_to_stop or step == replays_until) and step < schedule.steps
        # Before the evaluation, which a resume can make again: a scheduler's kill does not wait for it.
        if is_stopping or is_time or checkpointer.is_scheduled(step):
            checkpointer.save(step, training.evaluator.history, is_stopping)
        evaluates = step == schedule.steps if replays_until else schedule.evaluates_after(step)
        if is_stopping or (evaluates and not _evaluate(training, step)):
            return False
        started = time.perf_counter()
    return True


def _starts_by_evaluating(training: Training, steps_done: int, is_replay: bool) -> bool:
    if steps_done == training.schedule.steps:
        return True
    if is_replay:
        return False
    if steps_done == 0:  # against its reference, an untrained policy ties on every pair
        return not training.objective.needs_reference
    is_made = any(each.step == steps_done for each in training.evaluator.history)
    return training.schedule.evaluates_after(steps_done) and not is_made


def _evaluate(training: Training, step: int) -> bool:
    """Evaluates, and keeps the model if it is the best. False if a stop cut that short; the last is never cut."""
    schedule, evaluator = training.schedule, training.evaluator
    stop = training.stop if step < schedule.steps else None
    if not evaluator.evaluate(training.network, step, step / schedule.steps_per_epoch, stop):
        training.checkpointer.save(step, evaluator.history, is_stopping=True)
        return False
    epochs = [
        each
        for each in evaluator.history
        if each.step and (schedule.ends_epoch(each.step) or each.step == schedule.steps)
    ]
    best = max(epochs, key=lambda each: -each.loss if each.accuracy is None else each.accuracy, default=None)
    if schedule.recipe.checkpoint.keep_best and best is not None and best.step == step:
        if training.ranks.is_first:
            with training.ranks.heartbeat.on_disk():
                training.exporter.export(training.run.best_model, step, best)
        # So that no resume goes back to before the best model on disk.
        training.checkpointer.save(step, evaluator.history)
    return True


def _take_step(training: Training, step: int, batches: list[MicroBatch]) -> tuple[Update, dict[str, float]]:
    schedule, objective, rows = training.schedule, training.objective, training.schedule.rows_of(step)
    seed_step(schedule.recipe.train.seed, step, training.ranks.rank)
    labels = [training.batcher.labels(row) for row in rows]
    count, seen = objective.count(labels), Outputs(rows, labels, training.ranks)
    for batch in batches:
        outputs = training.network(batch.pack.to(training.ranks.device))
        training.engine.backward(objective.loss_sum(outputs, batch.labels) / count)
        seen.add(batch, outputs)
    update = training.engine.update(step, schedule.learning_rate(step))
    return update, objective.metrics(seen.gathered(), labels)


def _record(training: Training, step: int, update: Update, figures: dict[str, float], seconds: float) -> None:
    schedule = training.schedule
    rows = schedule.rows_of(step)
    examples = training.batcher.examples
    tokens = sum(examples.packed_lengths[row] for row in rows)
    metrics = {
        "step": step,
        "epoch": schedule.epoch_of(step),
        "loss": update.loss,
        "lr": schedule.learning_rate(step),
        "grad_norm": update.grad_norm,
        **figures,
        "fingerprint": {"batch": batch_digest(map(examples.digest, rows)), "gradients": update.grad_checksum},
        "rows": len(rows),
        "tokens": tokens,
        "seconds": round(seconds, 4),
        "rows_per_second": round(len(rows) / seconds, 3),
        "tokens_per_second": round(tokens / seconds, 1),
    }
    append_line(training.run.metrics, {"format_version": FORMAT_VERSION, **metrics})
    places = [examples.row(row).place for row in rows] if training.checkpointer.job.last_step else None
    append_line(training.run.events, {"event": "step", "steps": schedule.steps, "places": places, **metrics})
