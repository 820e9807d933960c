"""Finds the user's runs: those under runs/, and those that were started with another --out."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from core.base.errors import BadInput
from core.protocol.run_folder import RunFolder
from harness.console.terminal import short_path
from harness.host.paths import RUNS, cache_folder
from harness.receipts.sweep import find_sweep, planned_under


def register_run(run: RunFolder) -> None:
    """Links a run into the cache, so that `runs` finds it outside runs/. Ignores failures, such as a read-only home."""
    with suppress(OSError):
        (cache_folder() / "runs").mkdir(parents=True, exist_ok=True)
        (cache_folder() / "runs" / hashlib.sha256(os.fsencode(run.root)).hexdigest()[:16]).symlink_to(run.root)


def runs_under(folder: Path) -> list[RunFolder]:
    """Returns the runs at any depth in a folder, and those that a sweep there has yet to start."""
    found = planned_under(folder)
    for parent, folders, files in os.walk(folder):
        if "train.log" in files or {"receipt.json", "metrics.jsonl"} <= {*files}:
            found.append(Path(parent))
            folders.clear()
        elif "sweep.json" in files:
            found += planned_under(Path(parent))
        folders.sort()
    return [RunFolder(root) for root in dict.fromkeys(path.resolve() for path in found)]


def known_runs() -> list[RunFolder]:
    """Returns the runs under runs/, and those that this user started elsewhere."""
    elsewhere = [path.resolve() for path in (cache_folder() / "runs").glob("*") if (path / "train.log").exists()]
    sweeps = dict.fromkeys(filter(None, map(find_sweep, elsewhere)))
    others = [*(run for sweep in sweeps for run in sweep.runs()), *map(RunFolder, elsewhere)]
    return list(dict.fromkeys([*runs_under(RUNS), *others]))


def named_runs(folders: list[Path]) -> list[RunFolder]:
    """Expands each folder into its runs, and refuses one that has none."""
    found = []
    for folder in folders:
        if not (own := runs_under(folder)):
            problem = f"{folder} holds no run." if folder.is_dir() else f"there is no folder {folder}."
            raise BadInput(problem, "Name a run folder, or a folder of runs. `scorewright runs` lists them.")
        found += own
    return list(dict.fromkeys(found))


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
        if len(inside) != 1 and (sweep := find_sweep(path)):
            where = short_path(sweep.root)
            if sweep.root == path.resolve():
                raise BadInput(f"{path} holds several runs.", f"Name one. `scorewright runs {where}` lists them.")
            raise BadInput(f"{path} is a part of the sweep {where}, and not a run that has begun.", "Name the sweep.")
        if len(inside) != 1:
            raise BadInput(f"{path} is not a run folder: it has no receipt.json.", "`scorewright runs` lists them.")
        path = inside[0]
    return RunFolder(path.resolve())
