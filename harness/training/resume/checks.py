"""Checks a resumed or replayed run against its receipt. A new run passes every check."""

from core.base.errors import BadInput, listing
from core.data.rows import SPLITS
from harness.console.reporter import Reporter
from harness.receipts.changes import changes_between, list_changes
from harness.receipts.record import Attempt
from harness.training.journal import Journal

RESTORE_OR_RESTART = "Put it back as it was, or start a new run."
POINT_TO_INPUTS = "Point to the run's original inputs with model.source=, data.train= or data.eval=."


def check_inputs(journal: Journal, folder: str) -> None:
    if journal.expected is None:
        return
    before, now = (
        {name: each for name, each in receipt.inputs.items() if name.startswith(f"{folder}/")}
        for receipt in (journal.expected, journal.receipt)
    )
    if not before:  # the run ended before it had hashed them
        return
    hashes = [{name: each["digest"]["sha256"] for name, each in side.items()} for side in (before, now)]
    if list(hashes[0].values()) != list(hashes[1].values()):
        what = "base model" if folder == "base-model" else "data"
        hint = RESTORE_OR_RESTART if journal.before else POINT_TO_INPUTS
        raise BadInput(f"the {what} has changed since the run began.\n{list_changes(changes_between(*hashes))}", hint)
    journal.receipt.inputs = {name: each for name, each in journal.receipt.inputs.items() if name not in now} | before


def check_rows(journal: Journal) -> None:
    """Raises if the rows changed since the run began. A new reader or tokenizer can do that with the same files."""
    before, now = journal.before and journal.before.record.data, journal.receipt.record.data
    if before and now:
        keys = ("sha256", "used", "tokens_in_full_sequences")
        sides = [
            {f"{split}_rows.{key}": data[split][key] for split in SPLITS for key in keys} for data in (before, now)
        ]
        if changes := changes_between(*sides):
            raise BadInput(f"the data has changed since the run began.\n{list_changes(changes)}", RESTORE_OR_RESTART)


def check_environment(journal: Journal, is_allowed: bool) -> None:
    last = _last_trained(journal)
    if last and (changes := journal.attempt.environment.changes_since(last.environment)):
        if not is_allowed:
            raise BadInput(
                f"the environment has changed since the run last trained.\n{list_changes(changes)}",
                "Restore that environment for a bit-identical result, or add --allow-changed-environment.",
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
