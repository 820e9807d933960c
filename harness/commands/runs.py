"""`scorewright runs`, `logs` and `stop`: what each run is, how far it has come, and how to end it.

Reference: json > runs

It is a list, with these keys for each run:

- `run`, `kind`, `status`, `started`, `model`, `data`: what it is.
- `steps_done`, `steps_planned`, `seconds_left`: how far it has come.
- `checkpoint`: the step of its newest checkpoint.
- `accuracy`: that of its last evaluation.
- `result`, `best`: the `step`, `metric` and `value` of its last evaluation, and of its best, with where the `weights`
  are.
- `bytes`: its size on disk.
- `problem`: why its receipt cannot be read.
"""

import re
import shlex
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from core.base.errors import BadInput
from core.kinds import Kind
from core.protocol.events import LineReader
from core.stored.evaluation import Evaluation
from core.stored.run_folder import RunFolder
from harness.host.folders import descriptor_path
from harness.host.machine import size_on_disk
from harness.launch.detached import is_live, stop_and_wait
from harness.provenance.runs import RunState, describe_stop, find_run, known_runs, runs_under, state_of
from harness.receipts.measurements import Best, find_best, headline_text, read_history, read_metrics
from harness.receipts.statement import Receipt
from harness.receipts.sweep import SweepFolder, sweep_at
from harness.report.blocks import Block, CommandResult, NamedCells, Report, Table, Text
from harness.report.progress import TIMED_STEPS
from harness.report.reporter import Reporter
from harness.report.terminal import byte_size, duration, short_path
from harness.sweep.messages import sweep_summary

POLL_SECONDS = 0.2
DEEPSPEED_INFO = re.compile(rb"\[[\d :,-]+\] \[INFO\] \[")
Order = Literal["started", "name", "result", "best", "size", "left"]
STATUSES = (
    *("planned", "queued", "preparing", "waiting", "running", "stopping"),
    *("finished", "stopped", "interrupted", "failed", "refused", "died", "unreadable"),
)


@dataclass(frozen=True)
class ListedRun:
    state: RunState
    bytes: int
    model: str | None = None
    data: str | None = None
    seconds_left: float | None = None
    last: Evaluation | None = None
    best: Best | None = None
    cost_limit: float = 0.0

    def as_json(self) -> dict[str, Any]:
        weights = self.best.weights if self.best else None
        return asdict(self.state) | {
            "model": self.model,
            "data": self.data,
            "bytes": self.bytes,
            "seconds_left": self.seconds_left,
            "result": _figure_of(self.last),
            "best": self.best and (_figure_of(self.best.evaluation) or {}) | {"weights": weights and str(weights)},
        }

    def cells(self) -> NamedCells:
        state, last = self.state, self.last
        best = self.best.evaluation if self.best and self.best.is_earlier else None
        return {
            "Run": short_path(Path(state.run)),
            "Kind": state.kind,
            "Status": state.status,
            "Step": state.started and f"{state.steps_done}/{state.steps_planned or '?'}",
            "Left": None if self.seconds_left is None else duration(self.seconds_left),
            "Checkpoint": str(state.checkpoint or ""),
            "Result": headline_text(last) + f" at {last.step}" * (last.step != state.steps_done) if last else None,
            "Best": f"{headline_text(best)} at {best.step}" if best else None,
            "Model": self.model,
            "Data": self.data,
            "Size": byte_size(self.bytes) if self.bytes else None,
            "Started": state.started,
        }

    def sort_key(self, order: Order) -> tuple[Any, ...]:
        """The best, the largest and the soonest to end come first. Results are ordered within each kind."""
        state = self.state
        if order in ("result", "best"):
            evaluation = self.last if order == "result" else self.best and self.best.evaluation
            merit = evaluation.merit(self.cost_limit) if evaluation else ()
            return state.kind or "", not merit, [-each for each in merit]
        return {
            "started": (state.status in ("queued", "planned"), state.started or "", state.run),
            "name": (state.run,),
            "size": (-self.bytes,),
            "left": (self.seconds_left is None, self.seconds_left),
        }[order]


@dataclass(frozen=True)
class Filters:
    kinds: list[Kind]
    statuses: list[str]
    model: str
    data: str

    def __post_init__(self) -> None:
        if unknown := [each for each in self.statuses if each not in STATUSES]:
            raise BadInput(
                f"--status {unknown[0]} is not a status.", f"They are {', '.join(STATUSES)}.", cause="unknown_status"
            )

    def keep(self, run: ListedRun) -> bool:
        return (
            (not self.kinds or run.state.kind in [each.name for each in self.kinds])
            and (not self.statuses or run.state.status in self.statuses)
            and self.model.lower() in (run.model or "").lower()
            and self.data.lower() in (run.data or "").lower()
        )


def report_runs(folder: Path | None, filters: Filters, order: Order, as_json: bool) -> CommandResult:
    if folder and not folder.is_dir():
        raise BadInput(f"there is no folder {folder}.", cause="no_such_folder")
    found = runs_under(folder) if folder else known_runs()
    listed = sorted(filter(filters.keep, map(_describe, found)), key=lambda run: run.sort_key(order))
    blocks: list[Block] = [Text(each.state.problem, "warning") for each in listed if each.state.problem]
    if not as_json:
        none = "No run matches." if found else "There are no runs yet. `scorewright train rm` makes one."
        blocks.append(Table.from_named([each.cells() for each in listed]) if listed else Text(none))
    return CommandResult(Report(blocks), [each.as_json() for each in listed])


def _describe(run: RunFolder) -> ListedRun:
    state, size = state_of(run), size_on_disk(run.root)
    with suppress(BadInput):  # the state has the problem
        receipt, history = Receipt.read(run.receipt), read_history(run)
        return ListedRun(
            state,
            size,
            model=receipt.recipe.model.source,
            data=" + ".join(each.train for each in receipt.recipe.data.sets().values()),
            seconds_left=_seconds_left(run, state),
            last=history[-1] if history else None,
            best=find_best(run, receipt, history),
            cost_limit=receipt.recipe.cost.limit,
        )
    return ListedRun(state, size)


def _seconds_left(run: RunFolder, state: RunState) -> float | None:
    """For the remaining steps alone, without evaluations and saves."""
    if state.status != "running" or not state.steps_planned or not (rows := list(read_metrics(run).values())):
        return None
    return round(fmean(row["seconds"] for row in rows[-TIMED_STEPS:]) * (state.steps_planned - state.steps_done), 1)


def _figure_of(evaluation: Evaluation | None) -> dict[str, Any] | None:
    if evaluation is None or (metric := evaluation.headline) is None:
        return None
    return {"step": evaluation.step, "metric": metric.key, "value": evaluation[metric]}


class _WithoutDeepSpeedInfo:
    """Rejects the 200 lines in which DeepSpeed prints its settings at each launch. Some records hold indented JSON."""

    def __init__(self) -> None:
        self._is_in_record = False

    def __call__(self, line: bytes) -> bool:
        self._is_in_record = bool(DEEPSPEED_INFO.match(line)) or (
            self._is_in_record and line.startswith((b"    ", b"}"))
        )
        return not self._is_in_record


def log_lines(folder: Path, follow: bool, last: int | None, shows_all: bool) -> Iterator[str]:
    """Yields the log's lines, or the `last` of those so far. With `follow`, it goes on until the run has ended."""
    owner = _log_owner(folder)
    log = owner.log
    if not log.is_file():
        raise BadInput(f"{folder} has no {log.name}.", cause="no_log")
    with log.open("rb") as file:
        reader, goes_on, is_wanted = LineReader(file), True, _WithoutDeepSpeedInfo()
        while goes_on:
            goes_on = follow and is_live(owner)  # asked first, so that the last lines are read after the end
            lines = reader.new_lines()
            if not goes_on and reader.partial_line:
                lines.append(reader.partial_line)
            lines = lines if shows_all else list(filter(is_wanted, lines))
            for line in lines if last is None else lines[max(0, len(lines) - last) :]:
                # A library's progress bar redraws itself after a carriage return.
                yield line.rstrip(b"\r").rpartition(b"\r")[2].decode(errors="replace")
            last = None
            time.sleep(POLL_SECONDS if goes_on else 0)


def _log_owner(folder: Path) -> RunFolder | SweepFolder:
    if sweep_at(folder):
        return SweepFolder(descriptor_path(folder))
    return RunFolder(descriptor_path(find_run(folder).root))


def stop_folder(folder: Path, reporter: Reporter) -> CommandResult:
    if sweep := sweep_at(folder):
        idle = [] if stop_supervisor(sweep, reporter) else [Text(f"{short_path(sweep.root)} is not running.")]
        return CommandResult(Report([*idle, *sweep_summary(sweep).blocks]))
    run = find_run(folder)
    was_alive = stop_supervisor(run, reporter)
    status, name = state_of(run).status, short_path(run.root)
    if was_alive and status != "finished":
        return CommandResult(Report([Text(f"{describe_stop(run)} To resume: scorewright resume {shlex.quote(name)}")]))
    return CommandResult(Report([Text(f"{name} is not running. Its status is: {status}.")]))


def stop_supervisor(folder: RunFolder | SweepFolder, reporter: Reporter) -> bool:
    """Asks a run or a sweep to save and stop, and waits until it has. Returns whether anything was alive."""
    is_sweep, was_alive = isinstance(folder, SweepFolder), is_live(folder)
    if was_alive:
        reporter.stage(f"Waiting for the {'sweep' if is_sweep else 'run'} to stop")
        stop_and_wait(folder)
    # Runs outlive a sweep's supervisor that was killed, and can be resumed one by one.
    runs = folder.runs() if isinstance(folder, SweepFolder) else []
    return any([was_alive, *(stop_supervisor(run, reporter) for run in runs)])
