"""Finds the user's runs: those under runs/, and those that were started with another --out."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from core.base.errors import BadInput
from core.protocol.run_folder import RunFolder
from harness.host.paths import RUNS, cache_folder
from harness.provenance.run_state import RunState, state_of


def register_run(run: RunFolder) -> None:
    """Links a run into the cache, so that `runs` finds it outside runs/. Ignores failures, such as a read-only home."""
    with suppress(OSError):
        (cache_folder() / "runs").mkdir(parents=True, exist_ok=True)
        (cache_folder() / "runs" / hashlib.sha256(os.fsencode(run.root)).hexdigest()[:16]).symlink_to(run.root)


def list_runs(folder: Path | None) -> list[RunState]:
    candidates = [] if folder else list((cache_folder() / "runs").glob("*"))
    for parent, folders, files in os.walk(folder or RUNS):
        if "train.log" in files:
            candidates.append(Path(parent))
            folders.clear()
    roots = {path.resolve() for path in candidates if (path / "train.log").exists()}
    return sorted((state_of(RunFolder(root)) for root in roots), key=lambda state: (state.started or "", state.run))


def find_receipt_folder(path: Path) -> RunFolder:
    """Returns the folder with the receipt. `path` is a run folder, a model folder, or the parent of a single run."""
    if not path.is_dir():
        raise BadInput(f"there is no folder {path}.", "Name a run folder, or its model/.")
    folder = RunFolder(path.resolve())
    if any(each.exists() for each in (folder.receipt, folder.recipe, folder.envelope)):
        return folder
    inside = list(folder.root.glob(f"*/{folder.receipt.name}"))
    if len(inside) != 1:
        raise BadInput(
            f"{path} has no receipt.json.", "Name a run folder, or its model/. `scorewright runs` lists them."
        )
    return RunFolder(inside[0].parent)


def find_run(path: Path) -> RunFolder:
    if not (path / "receipt.json").exists() and not (path / "train.log").exists():
        inside = [each.parent for each in path.glob("*/receipt.json")]
        if len(inside) != 1:
            raise BadInput(f"{path} is not a run folder: it has no receipt.json.", "`scorewright runs` lists them.")
        path = inside[0]
    return RunFolder(path.resolve())
