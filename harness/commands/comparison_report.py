"""Words a comparison, for the terminal and the page: for each group of runs, its answer and its tables."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from core.stored.evidence import ErrorRates, describe_errors, supports_claims
from harness.commands.comparison import SEED, Comparison, Entry
from harness.provenance.public_names import public_names
from harness.receipts.measurements import figure_text, read_metrics
from harness.report.pages import render
from harness.report.plots import as_image, new_plot
from harness.report.tables import Cell, Table
from harness.report.terminal import plural
from harness.run.page import smoothed

NAMES = {
    "accuracy": "accuracy",
    "sign_accuracy": "sign accuracy",
    "loss": "loss",
    "reward": "reward",
    "cost": "cost",
    "gold": "gold",
    "kl": "KL",
}
BETTER = {"loss": "lower", "cost": "lower", "kl": ""}
WHY_APART = {
    "kind": "they are of another kind",
    "rows": "they were evaluated on other rows",
    "metric": "they are judged by another figure",
    "tokens": "their loss is over other tokens",
    "reward": "their rewards come from another reward model",
    "cost": "they do not have the same cost model",
}
MAX_KEY_COLUMNS = 3
SAME_ROWS = "To measure them on the same rows, give them all to `scorewright eval`."


@dataclass(frozen=True)
class Section:
    warning: str
    answer: list[str]
    tables: dict[str, Table]
    """By title."""
    notes: list[str]
    labels: dict[str, str]
    """By folder, each run's name in a plot's legend. The seeds of a setting share one."""


def sections_of(report: dict[str, Any]) -> Iterator[Section]:
    for number, group in enumerate(report["groups"]):
        entries = [each for each in report["runs"] if each["group"] == number]
        cause = group["not_comparable_by"]
        warning = f"These are not comparable with the first runs, as {WHY_APART[cause]}." if cause else ""
        warning += f" {SAME_ROWS}" if cause in ("rows", "reward", "cost") else ""
        order = [run for setting in group["settings"] for run in setting["runs"]]
        entries.sort(key=lambda each: order.index(each["run"]) if each["run"] in order else len(order))
        keys = _keys_of(report["runs"], entries)
        has_seeds = any(len(each["seeds"]) > 1 for each in group["settings"])
        tables = {"Settings, over their seeds": _settings_table(group, entries, keys)} if has_seeds else {}
        tables["Runs"] = _runs_table(group, entries, keys)
        tables |= {} if _are_few(keys) else {"Keys that differ": _keys_table(entries, keys)}
        labels = {each["run"]: each["name"] for each in entries}
        for each in group["settings"] if len(group["settings"]) > 1 else ():
            labels |= dict.fromkeys(each["runs"], setting_name(each, entries, keys))
        answer = list(_answer(group, entries, keys))
        yield Section(warning, answer, tables, list(_notes(group, entries)), labels)
    if unmeasured := [each for each in report["runs"] if each["group"] is None]:
        keys = _keys_of(report["runs"], unmeasured)
        rows = [["Run", "Status"], *([each["name"], each["status"]] for each in unmeasured)]
        tables = {"Runs": [list(map(Cell, row)) for row in rows]}
        tables |= {"Keys that differ": _keys_table(unmeasured, keys)} if keys else {}
        warning = "These are not comparable, as they have no held-out result."
        yield Section(warning, [], tables, [], {each["run"]: each["name"] for each in unmeasured})


def _keys_of(everything: list[Entry], entries: list[Entry]) -> list[str]:
    """Returns the keys that tell these runs apart, or if none does, that tell them from the first run."""
    keys = list(entries[0]["differs"])
    within = [key for key in keys if any(each["differs"][key] != entries[0]["differs"][key] for each in entries)]
    first = next((each for each in everything if each["group"] == 0 and each not in entries), None)
    others = [key for key in keys if first and first["differs"][key] != entries[0]["differs"][key]]
    return within or [key for key in others if first and first["kind"] == entries[0]["kind"]]


def value_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def setting_name(setting: Entry, entries: list[Entry], keys: list[str]) -> str:
    """Names a setting by its values, or if that would be long, by its folders."""
    own = [each for each in entries if each["run"] in setting["runs"]]
    words = [f"{key}={value_text(setting['differs'][key])}" for key in keys if key in setting["differs"]]
    if words and _are_few(keys):
        is_mixed = any(each["kind"] != own[0]["kind"] for each in entries)
        return " ".join([own[0]["kind"], *words] if is_mixed else words)
    folder = os.path.commonpath([each["name"] for each in own])
    has_others = any(Path(each["name"]).is_relative_to(folder) for each in entries if each not in own)
    return ", ".join(each["name"] for each in own) if has_others or not folder else folder


def _are_few(keys: list[str]) -> bool:
    return len({*keys} - {SEED}) <= MAX_KEY_COLUMNS


def _keys_table(entries: list[Entry], keys: list[str]) -> Table:
    rows = [[key, *(value_text(each["differs"][key]) for each in entries)] for key in keys]
    return [list(map(Cell, row)) for row in (["Key", *(each["name"] for each in entries)], *rows)]


def _answer(group: Entry, entries: list[Entry], keys: list[str]) -> Iterator[str]:
    if not group["settings"]:
        yield "None of these runs has finished, so none is ranked."
        return
    (best, *others), metric = group["settings"], group["metric"]
    result = f"{NAMES[metric]} {_mean_text(metric, best['metrics'][metric])}"
    result += f", cost {_mean_text('cost', best['metrics']['cost'])}" if "cost" in best["metrics"] else ""
    result += f" over {len(best['seeds'])} seeds" if len(best["seeds"]) > 1 else ""
    result += f", on {plural(group['rows'], 'held-out row')}" if group["rows"] else ""
    if others:
        yield f"Best: {setting_name(best, entries, keys)}, with {result}."
    else:
        which = "These runs have the same settings" if len(best["runs"]) > 1 else "There is one finished run"
        yield f"{which}: {result}."
    for each in entries:
        if each["run"] in best["runs"] and each["limit"] and not each["limit"]["is_met"]:
            yield f"{each['name']} ends {each['limit']['verdict']}."
    if not others:
        return
    intervals = [each["difference"]["interval"] for each in others]
    close = [each for each, within in zip(others, intervals, strict=True) if within and within[0] <= 0 <= within[1]]
    if "cost" in best["metrics"]:
        yield "Runs are ranked by how far their cost is over their limit, and then by reward."
    if close:
        names = "; ".join(setting_name(each, entries, keys) for each in close[:3])
        more = f"; and {len(close) - 3} more" if len(close) > 3 else ""
        yield f"Its {NAMES[metric]} is not clearly different from that of {names}{more}."
    elif all(intervals):
        yield f"Its {NAMES[metric]} is clearly different from that of every other setting."


def _mean_text(key: str, over_seeds: dict[str, Any]) -> str:
    deviation = over_seeds["deviation"]
    return figure_text(key, over_seeds["mean"]) + ("" if deviation is None else f" ± {figure_text(key, deviation)}")


def _figure(key: str, value: float | None, interval: tuple[float, float] | None) -> Cell:
    within = f"{figure_text(key, interval[0])} to {figure_text(key, interval[1])}" if interval else ""
    return Cell("-") if value is None else Cell(figure_text(key, value), within)


def _difference(metric: str, difference: Entry | None) -> Cell:
    if not difference or not metric.endswith("accuracy"):
        return _figure(metric, difference["value"], difference["interval"]) if difference else Cell("best")
    within = " to ".join(f"{100 * each:+z.1f}" for each in difference["interval"] or ())
    return Cell("-") if difference["value"] is None else Cell(f"{100 * difference['value']:+z.1f} points", within)


def _heading(key: str) -> Cell:
    way = BETTER.get(key, "higher")
    return Cell(NAMES[key][0].upper() + NAMES[key][1:], way and f"{way} is better")


def _table(rows: list[dict[Cell, Cell | None]]) -> Table:
    """Leaves out the columns that no row has."""
    columns = [heading for heading in rows[0] if any(row[heading] for row in rows)]
    return [columns, *([row[heading] or Cell("-") for heading in columns] for row in rows)]


def _shown(metric: str, figures: list[dict[str, Any]]) -> list[str]:
    return [metric, *(key for key in NAMES if key != metric and any(key in each for each in figures))]


def _settings_table(group: Entry, entries: list[Entry], keys: list[str]) -> Table:
    metric, settings = group["metric"], group["settings"]
    shown = _shown(metric, [each["metrics"] for each in settings])
    rows: list[dict[Cell, Cell | None]] = []
    for each in settings:
        means = {
            _heading(key): Cell(_mean_text(key, each["metrics"][key]).replace(" ", "\N{NO-BREAK SPACE}"))
            if key in each["metrics"]
            else None
            for key in shown
        }
        rows.append(
            {
                Cell("Setting"): Cell(setting_name(each, entries, keys) if settings[1:] else "all the runs"),
                _heading(metric): None,  # it comes before the difference
                Cell("Difference", "from the best"): _difference(metric, each["difference"]) if settings[1:] else None,
                **means,
                Cell("Seeds"): Cell(str(len(each["seeds"]))),
            }
        )
    return _table(rows)


def _runs_table(group: Entry, entries: list[Entry], keys: list[str]) -> Table:
    metric, has_rivals = group["metric"], sum(len(setting["runs"]) for setting in group["settings"]) > 1
    shown = _shown(metric, [each["metrics"] for each in entries])
    rows: list[dict[Cell, Cell | None]] = []
    for each in entries:
        metrics, best, is_finished = each["metrics"], each["best_evaluation"], each["status"] == "finished"
        has_earlier = best and best["step"] != metrics["step"] and metric in best
        rows.append(
            {
                Cell("Run"): Cell(each["name"]),
                _heading(metric): None,
                Cell("Difference", "from the best run"): _difference(metric, each["difference"])
                if is_finished and has_rivals
                else None,
                Cell("Unfinished"): None if is_finished else Cell(f"{each['status']}; as of step {metrics['step']:,}"),
                **{Cell(key): Cell(value_text(each["differs"][key])) for key in keys if _are_few(keys)},
                **{_heading(key): _figure(key, metrics.get(key), metrics["intervals"].get(key)) for key in shown},
                Cell("Unsafe", "cost above 0"): _unsafe_share(metrics),
                Cell("Cost limit"): each["limit"] and Cell(each["limit"]["verdict"]),
                Cell("Earlier best", NAMES[metric]): Cell(figure_text(metric, best[metric]), f"step {best['step']:,}")
                if has_earlier
                else None,
            }
        )
    return _table(rows)


def _cost_models(metrics: dict[str, Any]) -> list[ErrorRates]:
    return list(map(ErrorRates.model_validate, metrics.get("cost_models", ())))


def _unsafe_share(metrics: dict[str, Any]) -> Cell | None:
    if "unsafe_share" not in metrics or not supports_claims(_cost_models(metrics)):
        return None
    return _figure("unsafe_share", metrics["unsafe_share"], metrics["intervals"]["unsafe_share"])


def _notes(group: Entry, entries: list[Entry]) -> Iterator[str]:
    shown = _shown(group["metric"], [each["metrics"] for each in entries])
    has_seeds = any(len(each["seeds"]) > 1 for each in group["settings"])
    yield f"Ranges are 95% intervals{', and ± is the standard deviation over seeds' if has_seeds else ''}."
    if any(each["limit"] for each in entries):  # they have the same cost models
        yield from describe_errors(max((_cost_models(each["metrics"]) for each in entries), key=len))
    if len(group["settings"]) > 1 and not has_seeds:
        yield "Each setting has one seed, so the intervals cover the held-out rows and not the luck of training."
    if "loss" in shown[1:] and any(key.startswith("loss.") for key in _keys_of(entries, entries)):
        yield "The losses have different formulas, so they say nothing about which run is better."
    if any(each["difference"] and not each["difference"]["interval"] for each in entries):
        yield f"A difference has no interval where a run lacks eval_scores.jsonl or eval_labels.jsonl. {SAME_ROWS}"


# The page of a comparison, with the runs' curves laid over one another.


COLOURS = ("#1f77b4", "#e66100", "#2ca02c", "#d62728", "#9467bd", "#8c564b", "#e377c2", "#555555", "#a6a600", "#17becf")
OTHERS = "#c5cad3"
"""For the settings after the tenth best."""
Curves = dict[str, list[tuple[float, float]]]


def comparison_page(comparison: Comparison) -> str:
    public, sections = public_names(comparison.runs), []
    report = comparison.report | {"runs": [each | {"name": public[each["run"]]} for each in comparison.report["runs"]]}
    for section in sections_of(report):
        names = list(dict.fromkeys(section.labels.values()))
        colours = dict(zip(names, COLOURS, strict=False))
        legend = [
            *colours.items(),
            *([(f"the other {len(names) - len(colours)}", OTHERS)] if names[len(colours) :] else []),
        ]
        sections.append((section, legend, list(_plots(comparison, section, colours))))
    return render("compare.html", Path(__file__).parent, report=report, sections=sections)


def _plots(comparison: Comparison, section: Section, colours: dict[str, str]) -> Iterator[dict[str, str]]:
    runs = {folder: comparison.runs[folder] for folder in section.labels}
    is_rl = any(run.receipt.kind.is_rl for run in runs.values())
    plots: list[tuple[str, Curves, str]] = []
    for key, name in NAMES.items():
        way = BETTER.get(key, "higher")
        curves: Curves = {
            folder: [(each.step, value) for each in run.history if (value := getattr(each, key)) is not None]
            for folder, run in runs.items()
        }
        plots.append((f"Held-out {name}" + (f" ({way} is better)" if way else ""), curves, "o-"))
    key, curves = "reward" if is_rl else "loss", {}
    for folder, run in runs.items():
        points = [(step, row[key]) for step, row in read_metrics(run.folder).items() if key in row]
        curves[folder] = [(step, value) for step, value in smoothed(points, is_noisy=True)[1]] if points else []
    for title, by_run, style in [*plots, (f"Training {key}, smoothed", curves, "-")]:
        if any(by_run.values()):
            axes = new_plot(title, "step" if is_rl else "update")
            for folder, drawn in reversed(by_run.items()):  # the best on top
                if drawn:
                    colour = colours.get(section.labels[folder], OTHERS)
                    axes.plot(*zip(*drawn, strict=True), style, color=colour, linewidth=1.2, markersize=3)
            yield as_image(axes)
