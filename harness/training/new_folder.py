"""Chooses the folder of a new run. An existing run is never overwritten."""

from pathlib import Path

from core.base.errors import BadInput
from core.protocol.run_folder import RunFolder
from harness.host.paths import timestamped_name
from harness.launch.request import Request
from harness.receipts.sweep import sweep_at

CHOOSE_ANOTHER = "Runs are never overwritten. Name another folder with --out, or leave --out off."


def new_run_folder(request: Request, out: Path | None) -> Path:
    """Returns --out, or by default a new folder under runs/. It creates nothing."""
    if request.cluster.nodes > 1 and out is None:
        raise BadInput("several nodes need one run folder.", "Name one that all of them share, with --out.")
    root = out or timestamped_name() / request.kind
    if request.cluster.node_rank == 0:
        refuse_existing(root)
    return root


def refuse_existing(root: Path) -> None:
    if (root.is_symlink() or root.exists()) and (not root.is_dir() or any(root.iterdir())):
        is_ours = RunFolder(root).receipt.exists() or sweep_at(root)
        can_resume = " `scorewright resume` continues an unfinished one." if is_ours else ""
        raise BadInput(f"{root} already exists.", CHOOSE_ANOTHER + can_resume)
