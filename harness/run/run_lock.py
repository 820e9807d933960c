"""Locks a run folder for one supervisor: a new folder for `train`, and an idle one for `resume`."""

import shutil
import time
from contextlib import suppress
from pathlib import Path

from core.base.errors import BadInput, NoResources
from core.stored.checkpoint import checkpoint_steps, folder_of, owner_of
from core.stored.run_folder import RunFolder
from harness.host.paths import timestamped_name
from harness.launch.detached import Claim, claiming, has_live_trainer, work_folders
from harness.launch.nodes import JOIN_SECONDS, rendezvous_folder
from harness.launch.request import Request
from harness.provenance.runs import known_runs, register_run
from harness.receipts.statement import Receipt
from harness.receipts.sweep import sweep_at
from harness.report.reporter import Reporter
from harness.run.resume import remove_partial_checkpoints

CHOOSE_ANOTHER = "Runs are never overwritten. Name another folder with --out, or leave --out off."


def new_run_folder(request: Request, out: Path | None) -> Path:
    """Returns --out, or by default a new folder under runs/. It creates nothing."""
    if request.cluster.nodes > 1 and out is None:
        raise BadInput(
            "several nodes need one run folder.", "Name one that all of them share, with --out.", cause="nodes_need_out"
        )
    root = out or timestamped_name() / request.kind.name
    if request.cluster.node_rank == 0:
        refuse_existing(root)
    return root


def refuse_existing(root: Path) -> None:
    if (root.is_symlink() or root.exists()) and (not root.is_dir() or any(root.iterdir())):
        is_ours = RunFolder(root).receipt.exists() or sweep_at(root)
        can_resume = " `scorewright resume` continues an unfinished one." if is_ours else ""
        raise BadInput(f"{root} already exists.", CHOOSE_ANOTHER + can_resume, cause="output_exists")


def claim_run(run: RunFolder, request: Request, reporter: Reporter) -> Claim[RunFolder]:
    """Locks the folder, and leaves the request there for the supervisor."""
    if run.node != 0:
        _await_first_node(run, request, reporter)
    elif not request.resumes:
        refuse_existing(run.root)
    with claiming(run, not request.resumes, _first_records) as claim:
        if request.resumes and run.node == 0:
            _clear_earlier_attempts(run)
        run.work.mkdir(parents=True)
        request.write(run.request)
        run.events.touch()
        if request.run_id and run.node == 0:
            rendezvous_folder(run.root, request.run_id).mkdir(parents=True)
    if not request.replay:
        register_run(run)
    return claim


def _first_records(run: RunFolder) -> list[Path]:
    """Returns what a run may have written before its launch. Another node leaves all of it to node 0."""
    if run.node != 0:
        return []
    records = run.receipt, run.envelope, run.report, run.recipe, run.local
    return [run.work.parent, run.sources, *records, run.evaluation_labels, run.trained_rows, run.parent_rows, run.log]


def _clear_earlier_attempts(run: RunFolder) -> None:
    if has_live_trainer(run):
        raise BadInput(
            f"{run.root} is still running: its trainer is saving a checkpoint.",
            "Try again when it has ended.",
            cause="trainer_is_saving",
        )
    refuse_shared_checkpoints(run)
    if run.work.parent.is_symlink():  # the scratch files behind it may be another run's
        run.work.parent.unlink()
    for folder in work_folders(run):
        shutil.rmtree(folder)
    remove_partial_checkpoints(run)


def _await_first_node(run: RunFolder, request: Request, reporter: Reporter) -> None:
    assert request.run_id is not None
    rendezvous = rendezvous_folder(run.root, request.run_id)
    reporter.stage(f"Waiting for node 0 in {run.root}")
    deadline = time.monotonic() + JOIN_SECONDS
    while True:
        # Check the recipe first, because node 0 creates the rendezvous folder before it writes the recipe.
        holds_a_run = run.recipe.exists() and not request.resumes
        if (rendezvous / f"{run.node}.beat").exists() or (holds_a_run and not rendezvous.is_dir()):
            raise BadInput(
                f"{run.root} holds a run that is not waiting for this node and --run-id.",
                CHOOSE_ANOTHER,
                cause="other_run",
            )
        if rendezvous.is_dir():
            return
        if time.monotonic() > deadline:
            raise NoResources(
                f"node 0 did not start within {JOIN_SECONDS // 60} minutes.",
                "Start it with the same --run-id, and a run folder that all nodes share.",
                cause="node_missing",
            )
        time.sleep(0.2)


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
            cause="checkpoints_in_use",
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
