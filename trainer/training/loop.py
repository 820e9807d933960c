"""The training loop. It steps an algorithm, and decides when to evaluate, save and stop."""

import time
from dataclasses import dataclass

import torch

from trainer.loader.loader import Loader
from trainer.models.export import Exporter
from trainer.runtime.context import RankContext
from trainer.runtime.determinism import seed_step
from trainer.runtime.ranks import Ranks
from trainer.training.checkpointer import Checkpointer
from trainer.training.evaluation import Evaluator
from trainer.training.metrics import record_step
from trainer.training.state import TrainingState


@dataclass(frozen=True)
class Loop:
    context: RankContext
    ranks: Ranks
    state: TrainingState
    loader: Loader
    evaluator: Evaluator
    checkpointer: Checkpointer
    exporter: Exporter

    def train(self) -> bool:
        """Runs the job's steps. Returns False if it stopped before the run's final step."""
        job, schedule, state, checkpointer = self.context.job, self.loader.schedule, self.state, self.checkpointer
        if self._starts_by_evaluating() and not self._evaluate(job.start_step):
            return False
        started = time.perf_counter()
        for step, batch in self.loader.of_steps(range(job.start_step + 1, schedule.steps + 1)):
            seed_step(job.recipe.train.seed, step, self.ranks.rank)
            for optimizer in state.optimizers.values():
                optimizer.begin_step(step)
            metrics = state.algorithm.step(batch, state.optimizers)
            if self.ranks.is_first:
                record_step(self.context, self.loader, state, step, metrics, time.perf_counter() - started)

            # Each rank sees files, signals and clocks differently, so the ranks vote to stay in step.
            votes = torch.tensor(
                [self.context.stop.is_requested(), checkpointer.is_timed_save_due()], dtype=torch.int32
            )
            is_asked_to_stop, is_save_due = self.ranks.sum(votes).tolist()
            is_stopping = (is_asked_to_stop or step == job.last_step) and step < schedule.steps
            # Save before evaluating: a scheduler's kill will not wait, and a resumed run can redo the evaluation.
            if is_stopping or is_save_due or checkpointer.is_scheduled(step):
                checkpointer.save(step, is_stopping)
            evaluates = step == schedule.steps if job.is_replay else schedule.evaluates_after(step)
            if is_stopping or (evaluates and not self._evaluate(step)):
                return False
            started = time.perf_counter()
        return True

    def _starts_by_evaluating(self) -> bool:
        steps_done, schedule = self.context.job.start_step, self.loader.schedule
        if steps_done == schedule.steps:
            return True
        if self.context.job.is_replay:
            return False
        if steps_done == 0:
            return self.state.algorithm.evaluates_before_training
        is_evaluated = any(each.step == steps_done for each in self.state.evaluations)
        return schedule.evaluates_after(steps_done) and not is_evaluated

    def _evaluate(self, step: int) -> bool:
        """Evaluates, and exports the model if it is the best. Returns False if a stop cut the evaluation short."""
        may_stop = step < self.loader.schedule.steps
        if not self.evaluator.evaluate(step, should_stop=lambda: may_stop and self.context.stop.is_requested()):
            self.checkpointer.save(step, is_stopping=True)
            return False
        best = self.evaluator.best_epoch()
        if self.context.job.recipe.checkpoint.keep_best and best is not None and best.step == step:
            if self.ranks.is_first:
                with self.ranks.heartbeat.disk_io():
                    self.exporter.export(self.context.run.best_model, step, best)
            # Without this save, a run could resume from a step earlier than the best model on disk.
            self.checkpointer.save(step)
        return True
