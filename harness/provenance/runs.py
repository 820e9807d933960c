"""Finds the user's runs, and the current state of each."""

import hashlib
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from core.base.errors import BadInput
from core.base.file_locks import is_locked
from core.metrics import ACCURACY
from core.protocol.events import EVENT, Launched, LineReader, Waiting
from core.stored.checkpoint import checkpoint_steps
from core.stored.evaluation import EvaluationReport
from core.stored.run_folder import RunFolder
from harness.host.paths import RUNS, cache_folder
from harness.launch.detached import has_live_trainer, work_folders
from harness.receipts.measurements import count_steps
from harness.receipts.statement import Receipt
from harness.receipts.sweep import SweepPlan, find_sweep, planned_under
from harness.report.terminal import short_path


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


def live_status(run: RunFolder) -> str | None:
    """Goes by file locks, since a killed run's receipt still says `running`."""
    if not is_locked(run.supervisor_lock):
        return "stopping" if has_live_trainer(run) else None
    is_waiting = False
    for folder in work_folders(run):
        if (folder / run.stop_request.name).exists():
            return "stopping"
        with suppress(OSError), (folder / run.events.name).open("rb") as file:
            for event in LineReader(file).new_messages(EVENT):
                if isinstance(event, Launched):
                    return "running"
                is_waiting = is_waiting or isinstance(event, Waiting)
    return "waiting" if is_waiting else "preparing"


def state_of(run: RunFolder) -> RunState:
    if not run.log.exists() and not run.receipt.exists() and (sweep := find_sweep(run.root)):
        return RunState(str(run.root), "queued" if sweep.is_live else "planned", SweepPlan.read(sweep.plan).kind.name)
    live = live_status(run)  # checked before the receipt, so a run that ends in between is not reported as dead
    try:
        receipt = Receipt.read(run.receipt)
    except BadInput as error:
        return RunState(str(run.root), live or "unreadable", problem=None if live else error.problem)
    accuracy = None
    with suppress(BadInput):  # the file is missing before the first evaluation, and `resume` rewrites it
        accuracy = EvaluationReport.read(run.evaluation).get(ACCURACY)
    record = receipt.record
    return RunState(
        run=str(run.root),
        status=live or ("died" if record.status == "running" else record.status),
        kind=receipt.kind.name,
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
            raise BadInput(
                problem, "Name a run folder, or a folder of runs. `scorewright runs` lists them.", cause="not_a_run"
            )
        found += own
    return list(dict.fromkeys(found))


def find_receipt_folder(path: Path) -> RunFolder:
    """Returns the folder with the receipt. `path` is a run folder, a model folder, or the parent of a single run."""
    if not path.is_dir():
        raise BadInput(f"there is no folder {path}.", "Name a run folder, or its model/.", cause="no_such_folder")
    folder = RunFolder(path.resolve())
    if any(each.exists() for each in (folder.receipt, folder.recipe, folder.envelope)):
        return folder
    inside = list(folder.root.glob(f"*/{folder.receipt.name}"))
    if len(inside) != 1:
        raise BadInput(
            f"{path} has no receipt.json.",
            "Name a run folder, or its model/. `scorewright runs` lists them.",
            cause="not_a_run",
        )
    return RunFolder(inside[0].parent)


def find_run(path: Path) -> RunFolder:
    if not (path / "receipt.json").exists() and not (path / "train.log").exists():
        inside = [each.parent for each in path.glob("*/receipt.json")]
        if len(inside) != 1 and (sweep := find_sweep(path)):
            where = short_path(sweep.root)
            if sweep.root == path.resolve():
                raise BadInput(
                    f"{path} holds several runs.",
                    f"Name one. `scorewright runs {where}` lists them.",
                    cause="several_runs",
                )
            raise BadInput(
                f"{path} is a part of the sweep {where}, and not a run that has begun.",
                "Name the sweep.",
                cause="run_not_begun",
            )
        if len(inside) != 1:
            raise BadInput(
                f"{path} is not a run folder: it has no receipt.json.",
                "`scorewright runs` lists them.",
                cause="not_a_run",
            )
        path = inside[0]
    return RunFolder(path.resolve())
