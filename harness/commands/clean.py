"""`scorewright clean`: frees the checkpoints and scratch files that runs no longer need."""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from core.base.errors import BadInput
from core.base.file_locks import is_locked
from core.protocol.checkpoint import checkpoint_steps, folder_of
from core.protocol.run_folder import RunFolder
from harness.console.reporter import Reporter, StagesOnly
from harness.console.terminal import short_path
from harness.host.machine import size_on_disk
from harness.inputs.run_models import lineage_of
from harness.provenance.checkpoint_models import LOCK, SCRATCH
from harness.provenance.run_state import has_live_trainer, state_of
from harness.provenance.verification import Verification
from harness.receipts.evaluations import find_best, read_history
from harness.receipts.statement import Receipt
from harness.training.resume.rewind import newest_intact_checkpoint
from harness.training.run_lock import lock_log

ENDED = ("finished", "stopped", "interrupted", "failed", "refused", "died")


@dataclass(frozen=True)
class Item:
    path: Path
    bytes: int
    reason: str
    is_freed: bool


@dataclass(frozen=True)
class Cleaning:
    run: RunFolder
    attempts: int
    """How many the receipt had. If the run has been resumed since, this plan no longer holds."""
    items: list[Item]


def plan_cleaning(run: RunFolder, reporter: Reporter) -> Cleaning:
    status = "being read" if is_locked(run.checkpoint_models / LOCK) else state_of(run).status
    if status in ("planned", "queued"):
        return Cleaning(run, 0, [])
    if status not in ENDED:
        return Cleaning(run, 0, [Item(run.root, size_on_disk(run.root), f"the run is {status}", False)])
    receipt = Receipt.read(run.receipt)
    folders = [*_checkpoints(run, receipt, reporter), *_leftovers(run)]
    items = [Item(path, size_on_disk(path), why, is_freed) for path, why, is_freed in folders if not path.is_symlink()]
    return Cleaning(run, len(receipt.record.attempts), items)


def _checkpoints(run: RunFolder, receipt: Receipt, reporter: Reporter) -> Iterator[tuple[Path, str, bool]]:
    steps, best = checkpoint_steps(run.checkpoints), find_best(run, receipt, read_history(run))
    is_finished, needed = receipt.record.status == "finished", {}
    if best and best.evaluation.step in steps and best.weights != run.model:
        checkpoint = folder_of(run.checkpoints, best.evaluation.step)
        if best.weights is None or best.weights == checkpoint or not _is_intact(best.weights, reporter):
            needed[checkpoint] = "it is the only copy of the run's best weights"
    if steps and is_finished and not _is_intact(run.model, reporter):
        needed[folder_of(run.checkpoints, steps[0])] = "the run's model/ is gone or damaged"
    if steps and not is_finished:
        # Verified, since an older checkpoint is what `resume` falls back on.
        intact = newest_intact_checkpoint(run, receipt.invocation, StagesOnly(reporter)) if len(steps) > 1 else None
        for step in (each for each in steps if intact is None or each >= intact.step):
            needed[folder_of(run.checkpoints, step)] = "`resume` needs it"
    for folder in (folder_of(run.checkpoints, step) for step in steps):
        unneeded = "the run has finished" if is_finished else "a newer checkpoint is intact"
        yield folder, needed.get(folder, unneeded), folder not in needed


def _is_intact(model: Path, reporter: Reporter) -> bool:
    """Whether an exported model has the weights that were recorded of it, so that its checkpoint may go."""
    reporter.stage(f"Verifying {short_path(model)}")
    found, hashes = Verification(), lineage_of(model).hashes
    found.compare({name: (model / name, digest) for name, digest in hashes.items()})
    return bool(found.checked) and not found.differences


def _leftovers(run: RunFolder) -> Iterator[tuple[Path, str, bool]]:
    yield from ((each, "it is damaged", True) for each in sorted(run.checkpoints.glob("damaged-step-*")))
    yield from ((each, "it was never completed", True) for each in sorted(run.checkpoints.glob(".step-*.partial")))
    for scratch in filter(Path.is_dir, (run.work.parent, run.checkpoint_models / SCRATCH)):
        yield scratch, "a killed command left it", True


def clean(cleaning: Cleaning) -> int:
    """Deletes what the plan frees, and returns its bytes. It holds the run's lock, so no resume can begin meanwhile."""
    run, freed = cleaning.run, [each for each in cleaning.items if each.is_freed]
    if not freed:
        return 0
    with run.log.open("ab") as log:
        lock_log(log, run.root)
        if has_live_trainer(run) or len(Receipt.read(run.receipt).record.attempts) != cleaning.attempts:
            raise BadInput(f"{run.root} has been resumed since it was looked at.", "Run `clean` again.")
        for item in reversed(freed):
            # Renamed first, so that a kill cannot leave half a checkpoint under a checkpoint's name.
            is_checkpoint = item.path.name.startswith("step-")
            shutil.rmtree(
                item.path.rename(item.path.with_name(f".{item.path.name}.partial")) if is_checkpoint else item.path
            )
    return sum(each.bytes for each in freed)
