"""`scorewright clean`: frees the checkpoints and scratch files that runs no longer need."""

import secrets
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from core.base.errors import BadInput
from core.base.file_locks import is_locked
from core.stored.checkpoint import checkpoint_steps, folder_of, own_steps, owner_of, verify_checkpoint
from core.stored.run_folder import RunFolder
from harness.host.machine import size_on_disk
from harness.host.paths import RUNS
from harness.inputs.run_models import lineage_of
from harness.launch.detached import has_live_trainer, locked_log
from harness.provenance.checkpoint_models import LOCK, SCRATCH
from harness.provenance.runs import known_runs, named_runs, runs_under, state_of
from harness.provenance.verify import Verification
from harness.receipts.measurements import Best, find_best, read_history
from harness.receipts.record import RunStep
from harness.receipts.statement import Receipt
from harness.report.blocks import CommandResult, Report, Table, Text
from harness.report.reporter import Reporter
from harness.report.terminal import byte_size, confirm, plural, short_path
from harness.report.text import show
from harness.run.run_lock import copy_that_shares

ENDED = ("finished", "stopped", "interrupted", "failed", "refused", "died")


@dataclass
class Decision:
    """What becomes of one folder."""

    path: Path
    bytes: int = field(init=False)
    reason: str
    is_freed: bool

    def __post_init__(self) -> None:
        self.bytes = size_on_disk(self.path)


@dataclass(frozen=True)
class Cleaning:
    run: RunFolder
    attempts: int
    """How many the receipt had. If the run has been resumed since, this plan no longer holds."""
    items: list[Decision]


def clean_runs(folders: list[Path], is_confirmed: bool, reporter: Reporter, as_json: bool) -> CommandResult:
    """Shows what it would delete and keep, and asks before it deletes.

    Reference: json > clean

    - `items`: for each, its `path` and `bytes`, whether to `delete` it, and the `reason`.
    - `bytes`, `freed_bytes`: how much can be freed, and how much was.
    """
    plans = [plan_cleaning(run, reporter) for run in (named_runs(folders) if folders else _runs_here(reporter))]
    items = [item for plan in plans for item in plan.items]
    rows = [
        ("delete" if each.is_freed else "keep", short_path(each.path), byte_size(each.bytes), each.reason)
        for each in sorted(items, key=lambda each: each.is_freed)
    ]
    show(Report([Table(rows)]), stderr=as_json)
    size, freed = sum(each.bytes for each in items if each.is_freed), 0
    if not any(each.is_freed for each in items):
        outcome = "There is nothing to free."
    elif is_confirmed or confirm(f"This would free {byte_size(size)}. Delete them?"):
        freed = sum(map(clean, plans))
        outcome = f"Freed {byte_size(freed)}."
    else:
        outcome = "Nothing was deleted. Add --yes to delete without being asked."
    listed = [
        {"path": str(each.path), "bytes": each.bytes, "reason": each.reason, "delete": each.is_freed} for each in items
    ]
    return CommandResult(Report([Text(outcome)]), {"items": listed, "bytes": size, "freed_bytes": freed})


def _runs_here(reporter: Reporter) -> list[RunFolder]:
    known = known_runs()
    here = {*runs_under(RUNS), *(run for run in known if run.root.is_relative_to(Path.cwd()))}
    if len(here) < len(known):
        reporter.note(f"Not looked at: {plural(len(known) - len(here), 'run')} outside this folder.")
    return [run for run in known if run in here]


def plan_cleaning(run: RunFolder, reporter: Reporter) -> Cleaning:
    if is_locked(run.checkpoint_models / LOCK):
        return Cleaning(run, 0, [Decision(run.root, "the run is being read", False)])
    if (status := state_of(run).status) in ("planned", "queued"):
        return Cleaning(run, 0, [])
    if status not in ENDED:
        return Cleaning(run, 0, [Decision(run.root, f"the run is {status}", False)])
    receipt = Receipt.read(run.receipt)
    if other := copy_that_shares(run, receipt.invocation):
        checkpoints = [Decision(run.checkpoints, f"it links to the checkpoints of {short_path(other)}", False)]
    else:
        checkpoints = [*_checkpoints(run, receipt, reporter), *_broken_checkpoints(run, receipt.invocation)]
    return Cleaning(run, len(receipt.record.attempts), [*checkpoints, *_scratch(run)])


def _checkpoints(run: RunFolder, receipt: Receipt, reporter: Reporter) -> Iterator[Decision]:
    own = own_steps(run.checkpoints, receipt.invocation)
    needed = _needed_steps(run, receipt, own, reporter) if own else {}
    unneeded = "the run has finished" if receipt.record.status == "finished" else "a newer checkpoint is intact"
    for step in checkpoint_steps(run.checkpoints):
        folder = folder_of(run.checkpoints, step)
        if step in own:
            yield Decision(folder, needed.get(step, unneeded), step not in needed)
        else:
            yield Decision(folder, _why_not_own(folder), False)


def _needed_steps(run: RunFolder, receipt: Receipt, steps: list[int], reporter: Reporter) -> dict[int, str]:
    """Returns why each of the checkpoints that must stay is needed."""
    needed, why = {}, None
    if receipt.record.status != "finished":
        why = "`resume` needs it"
    elif not _is_intact(run.model, receipt.outputs_in(run.model.name), reporter):
        why = "the run's model/ is gone or damaged"
    elif (adapter := receipt.outputs_in(run.adapter.name)) and not _is_intact(run.adapter, adapter, reporter):
        why = "the run's adapter/ is gone or damaged"
    if why:
        for step in steps:
            needed[step] = why
            if step == steps[-1]:
                break
            reporter.stage(f"Verifying the checkpoint of step {step:,}")
            if not verify_checkpoint(run.checkpoints, step, receipt.invocation).problems:
                break
            needed[step] = "it is damaged, and no newer checkpoint is intact"
    best = find_best(run, receipt, read_history(run))
    if best and best.evaluation.step in steps and not _has_a_model(run, receipt, best, reporter):
        needed.setdefault(best.evaluation.step, "it is the only copy of the run's best weights")
    return needed


def _has_a_model(run: RunFolder, receipt: Receipt, best: Best, reporter: Reporter) -> bool:
    """Whether the best weights are in an intact model of this very run and step."""
    if best.weights is None:
        return False
    if best.weights == run.model:
        return receipt.record.status == "finished"  # then its checkpoint is kept if it is damaged
    lineage = lineage_of(best.weights)
    is_of_step = lineage.step_of == RunStep(invocation=receipt.invocation, step=best.evaluation.step)
    return is_of_step and _is_intact(best.weights, lineage.hashes, reporter)


def _is_intact(model: Path, hashes: dict[str, str], reporter: Reporter) -> bool:
    reporter.stage(f"Verifying {short_path(model)}")
    found = Verification()
    found.compare({name: (model / name, digest) for name, digest in hashes.items()})
    return bool(found.checked) and not found.differences


def _broken_checkpoints(run: RunFolder, invocation: str) -> Iterator[Decision]:
    """These may have no id. They are then the run's own if no link leads to them."""
    owners = (invocation,) if run.checkpoints.is_symlink() else (invocation, None)
    for pattern, why in (("damaged-step-*", "it is damaged"), (".step-*.partial", "it was never completed")):
        for folder in filter(Path.is_dir, sorted(run.checkpoints.glob(pattern))):
            is_own = not folder.is_symlink() and owner_of(folder) in owners
            yield Decision(folder, why if is_own else _why_not_own(folder), is_own)


def _why_not_own(folder: Path) -> str:
    if folder.is_symlink():
        return "it is a link"
    return "it belongs to another run" if owner_of(folder) else "nothing marks it as this run's"


def _scratch(run: RunFolder) -> Iterator[Decision]:
    for folder in (run.work.parent, run.checkpoint_models / SCRATCH):
        if folder.is_dir() and folder.resolve() == run.root.resolve() / folder.relative_to(run.root):
            yield Decision(folder, "a killed command left it", True)


def clean(cleaning: Cleaning) -> int:
    """Deletes what the plan frees, and returns its bytes. It holds the run's lock, so no resume can begin meanwhile."""
    run, freed = cleaning.run, [each for each in cleaning.items if each.is_freed]
    if not freed:
        return 0
    with locked_log(run):
        if has_live_trainer(run) or len(Receipt.read(run.receipt).record.attempts) != cleaning.attempts:
            raise BadInput(
                f"{run.root} has been resumed since it was looked at.", "Run `clean` again.", cause="run_was_resumed"
            )
        for item in reversed(freed):
            # Renamed first, so that a kill cannot leave half a checkpoint under a checkpoint's name.
            folder = item.path
            if folder.name.startswith("step-"):
                folder = folder.rename(folder.with_name(f".{folder.name}-{secrets.token_hex(2)}.partial"))
            shutil.rmtree(folder)
    return sum(each.bytes for each in freed)
