"""The training loop."""

import time
from dataclasses import dataclass

from trainer.backbones.scorer import Scorer
from trainer.balancing import micro_batches
from trainer.batches import Batcher, MicroBatch, one_ahead
from trainer.determinism import seed_step
from trainer.documents import FORMAT_VERSION
from trainer.engine import Engine, Update
from trainer.evaluation import Evaluator
from trainer.job import append_line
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
    schedule: Schedule
    ranks: Ranks
    run: RunFolder


def train(training: Training) -> None:
    schedule = training.schedule
    training.scorer.train()
    training.evaluator.evaluate(training.scorer, step=0, epoch=0)
    started = time.perf_counter()
    for step, batches in one_ahead(lambda step: _own_batches(training, step), range(1, schedule.steps + 1)):
        update = _take_step(training, step, batches)
        if training.ranks.is_first:
            _record(training, step, update, time.perf_counter() - started)
        if schedule.evaluates_after(step):
            training.evaluator.evaluate(training.scorer, step, step / schedule.steps_per_epoch)
        started = time.perf_counter()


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
        training.engine.backward(objective.loss_sum(scores, batch.labels) / count)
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
