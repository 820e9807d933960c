"""Finds a run's current state. Liveness comes from file locks, since a killed run's receipt still says `running`."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from core.base.errors import BadInput
from core.base.file_locks import is_locked
from core.protocol.checkpoint import checkpoint_steps
from core.protocol.evaluation import EvaluationReport
from core.protocol.events import EventReader, Launched, Waiting
from core.protocol.run_folder import RunFolder
from harness.receipts.metrics import count_steps
from harness.receipts.statement import Receipt
from harness.receipts.sweep import SweepPlan, find_sweep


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


def work_folders(run: RunFolder) -> list[Path]:
    return sorted(run.work.parent.glob("leg-*"))


def has_live_trainer(run: RunFolder) -> bool:
    return any(is_locked(folder / run.trainer_lock.name) for folder in work_folders(run))


def live_status(run: RunFolder) -> str | None:
    if not is_locked(run.supervisor_lock):
        return "stopping" if has_live_trainer(run) else None
    is_waiting = False
    for folder in work_folders(run):
        if (folder / run.stop_request.name).exists():
            return "stopping"
        with suppress(OSError), (folder / run.events.name).open("rb") as file:
            for event in EventReader(file).new_events():
                if isinstance(event, Launched):
                    return "running"
                is_waiting = is_waiting or isinstance(event, Waiting)
    return "waiting" if is_waiting else "preparing"


def state_of(run: RunFolder) -> RunState:
    if not run.log.exists() and not run.receipt.exists() and (sweep := find_sweep(run.root)):
        return RunState(str(run.root), "queued" if sweep.is_live else "planned", SweepPlan.read(sweep.plan).kind)
    live = live_status(run)  # checked before the receipt, so a run that ends in between is not reported as dead
    try:
        receipt = Receipt.read(run.receipt)
    except BadInput as error:
        return RunState(str(run.root), live or "unreadable", problem=None if live else error.problem)
    accuracy = None
    with suppress(BadInput):  # the file is missing before the first evaluation, and `resume` rewrites it
        accuracy = EvaluationReport.read(run.evaluation).accuracy
    record = receipt.record
    return RunState(
        run=str(run.root),
        status=live or ("died" if record.status == "running" else record.status),
        kind=receipt.kind,
        started=record.attempts[0].started,
        steps_done=count_steps(run),
        steps_planned=record.steps_planned,
        checkpoint=next(iter(checkpoint_steps(run.checkpoints)), None),
        accuracy=accuracy,
    )


def describe_stop(run: RunFolder) -> str:
    state = state_of(run)
    saved = f"the newest checkpoint is of step {state.checkpoint:,}" if state.checkpoint else "there is no checkpoint"
    return f"Stopped after step {state.steps_done:,}; {saved}."
