"""Finds out whether a run's checkpoints/ is a link to a folder that another run uses."""

from contextlib import suppress
from pathlib import Path

from core.base.errors import BadInput
from core.protocol.checkpoint import checkpoint_steps, folder_of, owner_of
from core.protocol.run_folder import RunFolder
from harness.provenance.run_index import known_runs
from harness.receipts.statement import Receipt


def refuse_shared_checkpoints(run: RunFolder) -> None:
    """Resuming renames and deletes checkpoints, so it must not do that through a link to those of another run."""
    if not run.checkpoints.is_symlink():
        return
    invocation, target = Receipt.read(run.receipt).invocation, run.checkpoints.resolve()
    owners = {owner_of(folder_of(target, step)) for step in checkpoint_steps(target)}
    is_in_a_run = target.parent != run.root.resolve() and RunFolder(target.parent).receipt.exists()
    if is_in_a_run or owners - {invocation, None} or copy_that_shares(run, invocation):
        raise BadInput(
            f"{run.checkpoints} links to {target}, which another run uses.",
            "Replace the link with a folder, copy this run's newest checkpoint into it, and resume again.",
        )


def copy_that_shares(run: RunFolder, invocation: str) -> Path | None:
    """Returns the original, or another copy, of a copied run whose checkpoints/ links to the same place as theirs.

    Copies have one id, so a checkpoint cannot say which of them it belongs to.
    """
    if not run.checkpoints.is_symlink():
        return None
    target = run.checkpoints.resolve()
    for other in (*map(RunFolder, target.parents), *known_runs()):
        if other.root != run.root.resolve() and other.checkpoints.resolve() == target:
            with suppress(BadInput):
                if Receipt.read(other.receipt).invocation == invocation:
                    return other.root
    return None
