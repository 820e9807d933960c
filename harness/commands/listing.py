"""`scorewright runs`: what each run is, how far it has come, and what it takes up."""

from contextlib import suppress
from dataclasses import asdict, dataclass
from statistics import fmean
from typing import Any, Literal

from core.base.errors import BadInput
from core.protocol.evaluation import Evaluation
from core.protocol.run_folder import RunFolder
from harness.console.progress import TIMED_STEPS
from harness.host.machine import size_on_disk
from harness.provenance.run_state import RunState, state_of
from harness.receipts.evaluations import Best, find_best, headline, read_history
from harness.receipts.metrics import read_metrics
from harness.receipts.statement import Receipt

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
    kinds: list[str]
    statuses: list[str]
    model: str
    data: str

    def __post_init__(self) -> None:
        for status in (each for each in self.statuses if each not in STATUSES):
            raise BadInput(f"--status {status} is not a status.", f"They are {', '.join(STATUSES)}.")

    def keep(self, run: ListedRun) -> bool:
        return (
            (not self.kinds or run.state.kind in self.kinds)
            and (not self.statuses or run.state.status in self.statuses)
            and self.model.lower() in (run.model or "").lower()
            and self.data.lower() in (run.data or "").lower()
        )


def list_runs(runs: list[RunFolder], filters: Filters, order: Order) -> list[ListedRun]:
    return sorted(filter(filters.keep, map(_describe, runs)), key=lambda run: run.sort_key(order))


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
    found = headline(evaluation) if evaluation else None
    return {"step": evaluation.step, "metric": found[0], "value": found[1]} if evaluation and found else None
