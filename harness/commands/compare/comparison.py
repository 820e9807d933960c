"""Groups the runs that can be compared, averages over seeds, and measures each against the best."""

import math
import os
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev, variance
from typing import Any

from core.base.documents import FORMAT_VERSION
from core.base.errors import BadInput
from core.base.intervals import Z
from core.protocol.evaluation import Evaluation
from core.protocol.run_folder import RunFolder
from harness.commands.compare.results import RowValues, RunResults
from harness.commands.compare.settings import SEED, differing_settings
from harness.console.terminal import short_path
from harness.provenance.run_index import named_runs
from harness.provenance.run_state import state_of
from harness.receipts.evaluations import kept_within_limit
from harness.receipts.statement import Receipt

AVERAGED = ("accuracy", "sign_accuracy", "loss", "reward", "cost", "gold", "kl")
Entry = dict[str, Any]


@dataclass(frozen=True)
class Comparison:
    report: dict[str, Any]
    """The JSON document."""
    runs: dict[str, RunResults]
    """By folder."""


def compare(folders: list[Path]) -> Comparison:
    found = named_runs(folders)
    states = {run: state_of(run) for run in found}
    for problem in (state.problem for state in states.values() if state.problem):
        raise BadInput(problem, "Restore it from a good copy, or leave that run out.")
    begun = [run for run in found if states[run].started]
    if not begun:
        raise BadInput("none of these runs has begun.")
    names = _names(found)
    runs = [RunResults(run, names[run], states[run].status, Receipt.read(run.receipt)) for run in begun]
    entries = {
        run.name: _entry(run, differs)
        for run, differs in zip(runs, differing_settings([each.receipt for each in runs]), strict=True)
    }
    groups = _comparable([run for run in runs if run.metric])
    described = [_describe_group(number, own, groups[0], entries) for number, own in enumerate(groups)]
    report = {
        "format_version": FORMAT_VERSION,
        "runs": list(entries.values()),
        "groups": described,
        "not_begun": [str(run.root) for run in found if run not in begun],
    }
    return Comparison(report, {str(run.folder.root): run for run in runs})


def _names(runs: list[RunFolder]) -> dict[RunFolder, str]:
    """Names runs by the part of their paths that differs."""
    if len(runs) == 1:
        return {runs[0]: short_path(runs[0].root)}
    shared = Path(os.path.commonpath([run.root.parent for run in runs]))
    return {run: min(short_path(run.root), str(run.root.relative_to(shared)), key=len) for run in runs}


def _entry(run: RunResults, differs: dict[str, Any]) -> Entry:
    best = run.best
    return {
        "run": str(run.folder.root),
        "name": run.name,
        "kind": run.receipt.kind,
        "status": run.status,
        "differs": differs,
        "metrics": run.metrics(),
        "best_evaluation": best and best.evaluation.model_dump() | {"weights": best.weights and str(best.weights)},
        "limit": _limit(run),
        "group": None,
        "comparable": False,
        "difference": None,
    }


def _limit(run: RunResults) -> Entry | None:
    """Returns how the last evaluation stands to the run's cost limit, if it has one."""
    if not run.history or (last := run.history[-1]).cost is None:
        return None
    limit = run.receipt.recipe.cost.limit
    has_other = not last.is_within(limit) and kept_within_limit(run.folder, run.receipt, run.history)
    verdict = last.describe_limit(limit) + ("; its result is best-model/" if has_other else "")
    return {"value": limit, "is_met": last.is_within(limit), "verdict": verdict}


def _comparable(runs: list[RunResults]) -> list[list[RunResults]]:
    """Returns the groups of runs that were measured in the same way on the same rows, the largest first."""
    groups: list[list[RunResults]] = []
    for run in runs:
        if own := next((each for each in groups if not _why_apart(run, each[0])), None):
            own.append(run)
        else:
            groups.append([run])
    return sorted(groups, key=len, reverse=True)


def _why_apart(run: RunResults, other: RunResults) -> str | None:
    theirs = other.conditions()
    cause = next((cause for cause, value in run.conditions().items() if value != theirs.get(cause)), None)
    return cause or (None if run.has_the_rows_of(other) else "rows")


def _describe_group(number: int, runs: list[RunResults], first: list[RunResults], entries: dict[str, Entry]) -> Entry:
    """Also fills in the runs' own entries."""
    values = {run.name: run.row_values() for run in runs}
    for run in runs:
        entries[run.name].update(group=number, comparable=number == 0)
    ranked = [run for run in runs if run.is_ranked]
    by_setting = sorted(_by_setting(ranked, entries), key=lambda each: _merit(each[1]), reverse=True)
    best = max(ranked, key=lambda run: _merit([run]), default=None)
    for run in (each for each in ranked if best and each is not best):
        entries[run.name]["difference"] = _difference([run], [best] if best else [], values)
    settings = [
        {
            "differs": differs,
            "runs": [str(run.folder.root) for run in own],
            "seeds": [run.receipt.recipe.train.seed for run in _one_per_seed(own)],
            "metrics": _over_seeds(_one_per_seed(own)),
            "difference": _difference(_one_per_seed(own), _one_per_seed(by_setting[0][1]), values) if place else None,
        }
        for place, (differs, own) in enumerate(by_setting)
    ]
    return {
        "metric": runs[0].metric,
        "rows": runs[0].history[-1].rows,
        "not_comparable_by": _why_apart(runs[0], first[0]) if number else None,
        "best_run": best and str(best.folder.root),
        "settings": settings,
    }


def _by_setting(runs: list[RunResults], entries: dict[str, Entry]) -> list[tuple[dict[str, Any], list[RunResults]]]:
    """Groups the seeds of each setting. A new seed joins one even if it was saved, evaluated or placed differently."""

    def belongs(run: RunResults, others: list[RunResults]) -> bool:
        own, theirs = entries[run.name]["differs"], entries[others[0].name]["differs"]
        is_new_seed = all(each.receipt.recipe.train.seed != run.receipt.recipe.train.seed for each in others)
        ignored = (SEED, "compute.", "checkpoint.", "eval.") if is_new_seed else (SEED,)
        is_alike = all(own[key] == theirs[key] for key in own if not key.startswith(ignored))
        return is_alike and run.receipt.kind == others[0].receipt.kind

    def shared(group: list[RunResults]) -> dict[str, Any]:
        first, *others = (entries[run.name]["differs"] for run in group)
        return {
            key: value for key, value in first.items() if key != SEED and all(each[key] == value for each in others)
        }

    groups: list[list[RunResults]] = []
    for run in runs:
        if same := next((each for each in groups if belongs(run, each)), None):
            same.append(run)
        else:
            groups.append([run])
    return [(shared(each), each) for each in groups]


def _one_per_seed(runs: list[RunResults]) -> list[RunResults]:
    """A repeat of a seed would make the deviation look smaller than it is."""
    return list({run.receipt.recipe.train.seed: run for run in runs}.values())


def _over_seeds(runs: list[RunResults]) -> dict[str, dict[str, float | None]]:
    figures = {key: [getattr(run.history[-1], key) for run in runs] for key in AVERAGED}
    return {
        key: {"mean": fmean(values), "deviation": stdev(values) if len(values) > 1 else None}
        for key, values in figures.items()
        if None not in values
    }


def _merit(runs: list[RunResults]) -> tuple[float, ...]:
    means = {key: each["mean"] for key, each in _over_seeds(_one_per_seed(runs)).items()}
    if runs[0].metric == "sign_accuracy":
        return (means["sign_accuracy"] or 0.0,)
    uncosted = sum(run.history[-1].uncosted or 0 for run in _one_per_seed(runs))
    mean = Evaluation.model_validate({"step": 0, "epoch": 0, "pairs": 0, "uncosted": uncosted, **means})
    return mean.merit(runs[0].receipt.recipe.cost.limit)


def _difference(runs: list[RunResults], best: list[RunResults], values: dict[str, RowValues | None]) -> Entry:
    """Returns the mean headline figure of `runs` less that of `best`, with its 95% interval.

    The interval covers the choice of held-out rows, paired row by row, and any spread over seeds.
    """
    figures = [[getattr(run.history[-1], run.metric or "") for run in side] for side in (runs, best)]
    over_seeds = [(variance(side) / len(side), len(side) - 1) for side in figures if len(side) > 1]
    columns = [values[run.name] or [] for run in (*runs, *best)]
    rows = [[each for each in row if each is not None] for row in zip(*columns, strict=False)]
    changes = [fmean(row[: len(runs)]) - fmean(row[len(runs) :]) for row in rows if len(row) == len(columns)]
    if len(changes) < 2:
        return {"value": fmean(figures[0]) - fmean(figures[1]), "interval": None}
    mean, total, factor = fmean(changes), variance(changes) / len(changes) + sum(part for part, _ in over_seeds), Z
    if doubt := sum(part**2 / freedom for part, freedom in over_seeds):
        from scipy.stats import t  # it is slow to load

        factor = float(t.ppf(0.975, total**2 / doubt))  # Welch's, as a few seeds say little about their variance
    spread = factor * math.sqrt(total)
    return {"value": mean, "interval": (mean - spread, mean + spread)}
