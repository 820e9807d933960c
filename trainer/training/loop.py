"""The training loop. It steps an algorithm, and decides when to evaluate, save and stop."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import fmean

import torch

from core.base.documents import FORMAT_VERSION, append_line
from core.base.hashing import FileGuard
from core.protocol.events import StepDone, emit
from core.protocol.job import TrainJob
from trainer.engine.fingerprints import batch_digest, combined_checksum
from trainer.export.export import Exporter
from trainer.runtime.context import RankContext
from trainer.runtime.ranks import Ranks, seed_step
from trainer.signals.outside import STOPPED, SignalFailed
from trainer.training.checkpointer import Checkpointer
from trainer.training.evaluation import Evaluator
from trainer.training.loader import Loader
from trainer.training.state import TrainingState


@dataclass(frozen=True)
class Loop:
    context: RankContext[TrainJob]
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
        try:
            return self._steps()
        except SignalFailed as error:
            if error.cause != STOPPED:
                raise
            return False

    def _steps(self) -> bool:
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
            with self._saving_if_a_signal_fails(step - 1):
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

    @contextmanager
    def _saving_if_a_signal_fails(self, steps_done: int) -> Iterator[None]:
        """Every rank learns of the failure at the same point, before the state has changed."""
        try:
            yield
        except SignalFailed as error:
            self.checkpointer.save(steps_done, is_stopping=True)
            self.ranks.any(False)  # no rank ends before the first has published the checkpoint
            if steps_done and self.context.job.recipe.checkpoint.keep and not self.context.job.replay:
                error.hint = (
                    f"{error.hint} Step {steps_done:,} is saved, and `scorewright resume RUN` goes on from it. If you "
                    f"change the signal's file, start a new run with model.source=RUN/checkpoints/step-{steps_done}."
                ).strip()
            raise

    def _evaluates_after(self, step: int) -> bool:
        replay = self.context.job.replay
        if replay and (replay.last_evaluation is None or step > replay.last_evaluation):
            return False
        return self.loader.schedule.evaluates_after(step) if step else self.state.algorithm.evaluates_before_training

    def _evaluate(self, step: int) -> bool:
        """Evaluates, and exports the model if it is the best. Returns False if a stop cut the evaluation short."""
        may_stop = step < self.loader.schedule.steps
        with self._saving_if_a_signal_fails(step):
            is_done = self.evaluator.evaluate(step, should_stop=lambda: may_stop and self.context.stop.is_requested())
        if not is_done:
            self.checkpointer.save(step, is_stopping=True)
            return False
        self.tokens.refuse_if_changed()
        best = self.evaluator.best()
        if self.context.job.recipe.checkpoint.keep_best and best is not None and best.step == step:
            if self.ranks.is_first:
                with self.ranks.heartbeat.disk_io():
                    self.exporter.export(self.context.run.best_model, step, best)
            self.ranks.meet()
            # Without this save, a run could resume from a step earlier than the best model on disk.
            self.checkpointer.save(step)
        return True


def record_step(
    context: RankContext[TrainJob],
    loader: Loader,
    state: TrainingState,
    step: int,
    measured: dict[str, float],
    seconds: float,
) -> None:
    """Records a step. Loss and grad_norm average the exported model's updates. The fingerprint covers all models.

    Reference: files > Metrics > metrics.jsonl

    Each line has these keys, and the batch's own metrics. The progress line shows means over the last ten updates.

    - `step`, `epoch`: both count from 1.
    - `loss`, `grad_norm`: in RL, both are means over the policy's updates in the step.
    - `faults`: in RL, only where the policy [has collapsed or is mostly cut off](#faults).
    - `fingerprint.batch`: covers the tokens, labels and image hashes of the global batch, in order. In RL it covers
      only the prompts. It is the same on any hardware.
    - `fingerprint.rollout`: in RL, covers the responses' tokens.
    - `fingerprint.gradients`: covers every bit of the summed gradients. It is a checksum that is computed on the
      device: integer sums over blocks of 1,024, weighted by position.
    - `rows`, `tokens`: the batch's size. Tokens that rows share with each other are counted for each.
    - `seconds`, `rows_per_second`, `tokens_per_second`: these are not reproducible.
    """
    schedule, examples = loader.schedule, loader.examples["train"]
    rows = schedule.rows_of(step)
    tokens = sum(examples.packed_lengths[row] for row in rows) + measured.get("generated_tokens", 0)
    exported, *others = state.algorithm.trained_roles
    updates, rollout = state.optimizers[exported].updates_of_step, state.algorithm.rollout_digest
    checksums = [update.grad_checksum for each in state.optimizers.values() for update in each.updates_of_step]
    metrics = {
        "format_version": FORMAT_VERSION,
        "step": step,
        "epoch": schedule.epoch_of(step),
        "loss": fmean(update.loss for update in updates),
        "lr": schedule.learning_rate(step),
        "grad_norm": fmean(update.grad_norm for update in updates),
        **measured,
        **{
            state.algorithm.loss_key(role): fmean(each.loss for each in state.optimizers[role].updates_of_step)
            for role in others
        },
        **({"faults": faults} if (faults := state.algorithm.faults) else {}),
        "fingerprint": {
            "batch": batch_digest(map(examples.digest, rows)),
            **({"rollout": rollout} if rollout else {}),
            "gradients": combined_checksum(checksums),
        },
        "rows": len(rows),
        "tokens": tokens,
        "seconds": round(seconds, 4),
        "rows_per_second": round(len(rows) / seconds, 3),
        "tokens_per_second": round(tokens / seconds, 1),
    }
    append_line(context.run.metrics, metrics)
    replay = context.job.replay
    places = [examples.row(row).place for row in rows] if replay else []
    last_step = min(replay.last_step, schedule.steps) if replay else schedule.steps
    emit(context.run.events, StepDone(step=step, steps=last_step, metrics=metrics, places=places))
