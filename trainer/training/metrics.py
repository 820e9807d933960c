"""Writes a step's row of metrics.jsonl, and its event."""

from statistics import fmean

from core.base.documents import FORMAT_VERSION, append_line
from core.protocol.events import StepDone, emit
from trainer.engine.fingerprints import batch_digest, combined_checksum
from trainer.loader.loader import Loader
from trainer.runtime.context import RankContext
from trainer.training.state import TrainingState


def record_step(
    context: RankContext, loader: Loader, state: TrainingState, step: int, measured: dict[str, float], seconds: float
) -> None:
    """Records a step. Loss and grad_norm average the exported model's updates. The fingerprint covers all models."""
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
        **{f"{role}_loss": fmean(each.loss for each in state.optimizers[role].updates_of_step) for role in others},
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
