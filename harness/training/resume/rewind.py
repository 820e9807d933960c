"""Finds the checkpoint to resume from, and rewinds the run folder to it."""

import json
import secrets
import shutil

from core.base.documents import write_atomically
from core.protocol.checkpoint import STATE, Checkpoint, CheckpointState, checkpoint_steps, folder_of, verify_checkpoint
from core.protocol.evaluation import EvaluationReport
from core.protocol.run_folder import RunFolder
from harness.console.reporter import Reporter
from harness.console.units import plural
from harness.receipts.metrics import read_metrics


def newest_intact_checkpoint(run: RunFolder, invocation: str, reporter: Reporter) -> Checkpoint | None:
    for step in checkpoint_steps(run.checkpoints):
        reporter.stage(f"Verifying the checkpoint of step {step:,}")
        checkpoint = verify_checkpoint(run.checkpoints, step, invocation)
        if not (problems := checkpoint.problems):
            return checkpoint
        more = f", and {plural(len(problems) - 3, 'more problem')}" if len(problems) > 3 else ""
        reporter.note(f"warning: checkpoints/step-{step} is damaged: {'; '.join(problems[:3])}{more}.")
    return None


def rewind(run: RunFolder, step: int, reporter: Reporter) -> None:
    """Removes the exports, and the metrics and evaluations after `step`. Later checkpoints are renamed as damaged."""
    remove_partial_checkpoints(run)
    for damaged in (later for later in checkpoint_steps(run.checkpoints) if later > step):
        kept = folder_of(run.checkpoints, damaged).rename(
            run.checkpoints / f"damaged-step-{damaged}-{secrets.token_hex(2)}"
        )
        reporter.note(f"The damaged checkpoint is now checkpoints/{kept.name}. Delete it when you no longer need it.")
    for export in (run.model, run.adapter):
        shutil.rmtree(export, ignore_errors=True)
    _rewind_metrics(run, step, reporter)
    run.evaluation.unlink(missing_ok=True)
    run.evaluation_scores.unlink(missing_ok=True)
    if step and (history := CheckpointState.read(folder_of(run.checkpoints, step) / STATE).evaluations):
        EvaluationReport(**dict(history[-1]), history=history).write(run.evaluation)


def remove_partial_checkpoints(run: RunFolder) -> None:
    for folder in run.checkpoints.glob(".step-*.partial"):
        shutil.rmtree(folder, ignore_errors=True)


def _rewind_metrics(run: RunFolder, step: int, reporter: Reporter) -> None:
    if step == 0:
        run.metrics.unlink(missing_ok=True)
        return
    kept = {number: json.dumps(row) + "\n" for number, row in read_metrics(run).items() if 1 <= number <= step}
    if len(kept) < step:
        reporter.note(
            f"warning: metrics.jsonl has lost {plural(step - len(kept), 'row')}. The training is not affected."
        )
    write_atomically(run.metrics, "".join(kept[number] for number in sorted(kept)))
