"""The training loop. It steps an algorithm, and decides when to evaluate, save and stop."""

import time
from dataclasses import dataclass

import torch

from core.base.file_guard import FileGuard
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
    tokens: FileGuard
    """The tokenized rows stay mapped, so their files are checked after each use."""

    def train(self) -> bool:
        """Runs the job's steps. Returns False if it stopped before the run's final step."""
        job, schedule, state, checkpointer = self.context.job, self.loader.schedule, self.state, self.checkpointer
        # A resumed run evaluates its first step even if the checkpoint has that result. So it is always known which
        # attempt, on which hardware, an evaluation came from.
        if self._evaluates_after(job.start_step) and not self._evaluate(job.start_step):
            return False
        started = time.perf_counter()
        for step, batch in self.loader.of_steps(range(job.start_step + 1, schedule.steps + 1)):
            seed_step(job.recipe.train.seed, step, self.ranks.rank)
            for optimizer in state.optimizers.values():
                optimizer.begin_step(step)
            metrics = state.algorithm.step(batch, state.optimizers)
            self.tokens.refuse_if_changed()
            if self.ranks.is_first:
                record_step(self.context, self.loader, state, step, metrics, time.perf_counter() - started)

            # Each rank sees files, signals and clocks differently, so the ranks vote to stay in step.
            votes = torch.tensor(
                [self.context.stop.is_requested(), checkpointer.is_timed_save_due()], dtype=torch.int32
            )
            is_asked_to_stop, is_save_due = self.ranks.sum(votes).tolist()
            is_stopping = bool(is_asked_to_stop) and step < schedule.steps
            # Save before evaluating: a scheduler's kill will not wait, and a resumed run can redo the evaluation.
            if is_stopping or is_save_due or checkpointer.is_scheduled(step):
                checkpointer.save(step, is_stopping)
            if is_stopping or (self._evaluates_after(step) and not self._evaluate(step)):
                return False
            if job.replay and step == job.replay.last_step < schedule.steps:
                return False
            started = time.perf_counter()
        return True

    def _evaluates_after(self, step: int) -> bool:
        replay = self.context.job.replay
        if replay and (replay.last_evaluation is None or step > replay.last_evaluation):
            return False
        return self.loader.schedule.evaluates_after(step) if step else self.state.algorithm.evaluates_before_training

    def _evaluate(self, step: int) -> bool:
        """Evaluates, and exports the model if it is the best. Returns False if a stop cut the evaluation short."""
        may_stop = step < self.loader.schedule.steps
        if not self.evaluator.evaluate(step, should_stop=lambda: may_stop and self.context.stop.is_requested()):
            self.checkpointer.save(step, is_stopping=True)
            return False
        self.tokens.refuse_if_changed()
        best = self.evaluator.best()
        if self.context.job.recipe.checkpoint.keep_best and best is not None and best.step == step:
            if self.ranks.is_first:
                with self.ranks.heartbeat.disk_io():
                    self.exporter.export(self.context.run.best_model, step, best)
            # Without this save, a run could resume from a step earlier than the best model on disk.
            self.checkpointer.save(step)
        return True
