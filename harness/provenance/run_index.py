"""Finds the user's runs: those under runs/, and those that were started with another --out."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from core.protocol.run_folder import RunFolder
from harness.host.paths import cache_folder
from harness.provenance.run_state import RunState, state_of
from harness.receipts.run_files import RUNS


def remember(run: RunFolder) -> None:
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
