"""What a run is really doing, by its locks and not by its last word, and which runs there are."""

import hashlib
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from core.base.errors import BadInput
from core.protocol.checkpoint import steps_in
from core.protocol.evaluation import EvaluationReport
from core.protocol.run_folder import RunFolder
from harness.host.paths import cache_folder
from harness.receipts.run_files import RUNS, count_steps
from harness.receipts.statement import Receipt
from trainer.runtime.lifetime import is_locked


@dataclass(frozen=True)
class RunState:
    run: str
    status: str
    kind: str | None = None
    started: str | None = None
    steps_done: int = 0
    steps_planned: int | None = None
    checkpoint: int | None = None
    accuracy: float | None = None
    problem: str | None = None


def find_run(path: Path) -> RunFolder:
    if not (path / "receipt.json").exists() and not (path / "train.log").exists():
        inside = [each.parent for each in path.glob("*/receipt.json")]
        if len(inside) != 1:
            raise BadInput(f"{path} is not a run folder: it has no receipt.json.", "`scorewright runs` lists them.")
        path = inside[0]
    return RunFolder(path.resolve())


def work_folders(run: RunFolder) -> list[Path]:
    return sorted(run.work.parent.glob("leg-*"))


def has_live_trainer(run: RunFolder) -> bool:
    return any(is_locked(folder / run.trainer_lock.name) for folder in work_folders(run))


def live_status(run: RunFolder) -> str | None:
    if not is_locked(run.supervisor_lock):
        return "stopping" if has_live_trainer(run) else None
    events = b""
    for folder in work_folders(run):
        if (folder / run.stop_request.name).exists():
            return "stopping"
        with suppress(OSError):
            events += (folder / run.events.name).read_bytes()
    return (
        "running" if b'"event": "launched"' in events else "waiting" if b'"event": "waiting"' in events else "preparing"
    )


def state_of(run: RunFolder) -> RunState:
    live = live_status(run)  # before the receipt, so that a run that ends meanwhile is not taken for dead
    try:
        receipt = Receipt.read(run.receipt)
    except BadInput as error:
        return RunState(str(run.root), live or "unreadable", problem=None if live else error.problem)
    accuracy = None
    with suppress(BadInput):  # there is none before the first evaluation, and `resume` writes it anew
        accuracy = EvaluationReport.read(run.evaluation).accuracy
    record = receipt.record
    return RunState(
        run=str(run.root),
        status=live or ("died" if record.status == "running" else record.status),
        kind=receipt.kind,
        started=record.attempts[0].started,
        steps_done=count_steps(run),
        steps_planned=record.steps_planned,
        checkpoint=next(iter(steps_in(run.checkpoints)), None),
        accuracy=accuracy,
    )


def describe_stop(run: RunFolder) -> str:
    state = state_of(run)
    saved = f"the newest checkpoint is of step {state.checkpoint:,}" if state.checkpoint else "there is no checkpoint"
    return f"Stopped after step {state.steps_done:,}; {saved}."


def remember(run: RunFolder) -> None:
    """So that `runs` also finds a run whose --out is elsewhere. A read-only home is no reason to refuse one."""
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
