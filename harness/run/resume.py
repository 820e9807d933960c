"""Checks a resumed or replayed run against its receipt, and rewinds its folder to a checkpoint."""

import json
import secrets
import shutil

from core.base.documents import write_atomically
from core.base.errors import BadInput, listing
from core.stored.checkpoint import STATE, Checkpoint, CheckpointState, checkpoint_steps, folder_of, verify_checkpoint
from core.stored.evaluation import EvaluationReport
from core.stored.run_folder import RunFolder
from harness.inputs.input import POINT_TO_INPUTS
from harness.launch.request import Origin
from harness.provenance.input_locations import key_of_input
from harness.receipts.changes import changes_between, changes_in_common, list_changes
from harness.receipts.measurements import read_metrics
from harness.receipts.record import Attempt
from harness.receipts.statement import Receipt
from harness.report.reporter import Reporter
from harness.report.terminal import plural
from harness.run.journal import Journal

# Checks a resumed or replayed run against its receipt. A new run passes every check.


RESTORE_OR_RESTART = "Put it back as it was, or start a new run."
OTHER_ROWS = "the installed training code reads or tokenizes the data differently from the code that made the run."
USE_SOURCE = "To use the release that made the run, add --source recorded, or --source DIR for a checkout."
MODEL_FOLDERS = {"base-model": "the base model", "scorers": "a scorer"}


def check_inputs(journal: Journal, folder: str) -> None:
    if journal.origin:
        _check_inherited(journal.origin, journal.receipt, folder)
    _check_same_as_sweeps(journal, folder)
    if journal.expected is None or (journal.before and not journal.before.inputs_in(folder)):
        return  # a run may have ended before it hashed them
    refuse_other_inputs(
        journal.expected, journal.receipt, folder, RESTORE_OR_RESTART if journal.before else POINT_TO_INPUTS
    )
    prefix, inputs = f"{folder}/", journal.receipt.inputs
    journal.receipt.inputs = {name: each for name, each in inputs.items() if not name.startswith(prefix)} | {
        name: each for name, each in journal.expected.inputs.items() if name.startswith(prefix)
    }


def refuse_other_inputs(expected: Receipt, found: Receipt, folder: str, hint: str = POINT_TO_INPUTS) -> None:
    hashes = [
        {f"{folder}/{name}": digest for name, digest in side.inputs_in(folder).items()} for side in (expected, found)
    ]
    # A data file may be renamed, but its place in the order matters. A model's files are known by their names.
    compared = hashes if folder in MODEL_FOLDERS else [list(side.values()) for side in hashes]
    if compared[0] != compared[1]:
        what = MODEL_FOLDERS.get(folder, "the data")
        raise BadInput(f"{what} has changed since the run began.\n{list_changes(changes_between(*hashes))}", hint)


def _check_inherited(origin: Origin, receipt: Receipt, folder: str) -> None:
    """Raises if an input that was found by the name in a receipt is not the one that the receipt means."""
    before = {name: digest for name, digest in origin.inputs.items() if name.startswith(f"{folder}/")}
    keys = {key_of_input(name)[0] for name in before}
    now = {
        name: digest
        for name, digest in receipt.input_hashes.items()
        if name.startswith(f"{folder}/") and key_of_input(name)[0] in keys
    }
    changes = changes_between(before, now)
    if folder == "pictures":  # other recipe keys can change which images are read
        changes = changes_in_common(before, now)
    if changes:
        key = key_of_input(changes[0].key)[0].partition("[")[0]
        raise BadInput(
            f"an input has the name that the receipt gives, but other contents.\n{list_changes(changes)}",
            f"Give the original's path with {key}=, or name this one there to use it.",
        )


def _check_same_as_sweeps(journal: Journal, folder: str) -> None:
    found = journal.receipt.input_hashes
    before = {
        name: digest for name, digest in journal.same_inputs.items() if name.startswith(f"{folder}/") and name in found
    }
    if changes := changes_between(before, {name: found[name] for name in before}):
        problem = f"an input has changed since the sweep's earlier runs read it.\n{list_changes(changes)}"
        raise BadInput(problem, "Put it back as it was and resume the sweep, or start a new one.")


def check_rows(journal: Journal) -> None:
    """Raises if the rows changed since the run began. A new reader or tokenizer can do that with the same files."""
    before = journal.before.record.row_facts if journal.before else {}
    now = journal.receipt.record.row_facts
    if changes := changes_between({key: before[key] for key in now if key in before} or now, now):
        last = _last_trained(journal)
        if last and last.source.training_sha256 != journal.attempt.source.training_sha256:
            raise BadInput(f"{OTHER_ROWS}\n{list_changes(changes)}", USE_SOURCE)
        raise BadInput(f"the data has changed since the run began.\n{list_changes(changes)}", RESTORE_OR_RESTART)


def check_environment(journal: Journal, is_allowed: bool) -> None:
    last = _last_trained(journal)
    if last and journal.attempt.environment.changes_since(last.environment):
        changes = journal.attempt.environment.all_changes_since(last.environment)
        if not is_allowed:
            raise BadInput(
                f"the environment has changed since the run last trained.\n{list_changes(changes)}",
                "Restore that environment for a bit-identical result, or add --allow-changed-environment. "
                + USE_SOURCE,
            )
        journal.attempt.changes += map(str, changes)


def note_what_may_change_bits(journal: Journal, start_step: int, reporter: Reporter) -> None:
    record, last = journal.receipt.record, _last_trained(journal)
    if last:
        journal.attempt.changes += map(str, journal.attempt.execution.changes_since(last.execution))
    record.bits_may_differ = start_step > 0 and (record.bits_may_differ or bool(journal.attempt.changes))
    if start_step and journal.attempt.changes:
        reporter.note(
            "The bits may differ from an uninterrupted run's, and the receipt says so:\n"
            + listing(journal.attempt.changes)
        )


def _last_trained(journal: Journal) -> Attempt | None:
    attempts = journal.before.record.attempts if journal.before else []
    return next((attempt for attempt in reversed(attempts) if attempt.has_trained), None)


# Finds the checkpoint to resume from, and rewinds the run folder to it.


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
