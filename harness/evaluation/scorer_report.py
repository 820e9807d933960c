"""Puts `eval`'s metrics of scorers into tables, sentences and a page, with its plots and the worst mistakes."""

import base64
import io
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from core.protocol.scores import ROWS_NAME
from core.rows.images import STORE_NAME, load_image
from core.rows.sample import Sample, as_text, read_samples
from harness.evaluation.metrics import LabelledScores, labelled_costs, pairs_of
from harness.evaluation.overlap import describe_count, notes_of
from harness.evaluation.scorers import EvaluationResult, warnings_for
from harness.provenance.public_names import public_name, with_public_names
from harness.report.pages import render
from harness.report.plots import as_image, new_plot
from harness.report.tables import HIGHER, LOWER, Cell, Findings, Table, short_names, with_interval
from harness.report.terminal import plural

# Puts `eval`'s metrics of scorers into tables and sentences.


Figures = dict[str, Any]
SIGNIFICANCE = 0.05
ACCURACIES = {"Accuracy": ("accuracy", "interval"), "Sign accuracy": ("sign_accuracy", "sign_interval")}


def findings_of(report: Figures) -> Findings:
    models = report["models"]
    names = short_names([model["name"] for model in models])
    headings = [Cell(name) for name in names]
    is_trained_on = any(model["trained_on"]["rows"] for model in models)
    details = {
        "Details": [
            [Cell("Metric", "includes training rows" if is_trained_on else ""), *headings],
            *_detail_rows(report),
        ]
    }
    if len(report["categories"]) > 1:
        details["By category"] = [[Cell("Category", HIGHER), *headings], *_category_rows(report)]
    comparisons = [
        _describe_comparison(names[0], name, each) for name, each in zip(names[1:], report["comparisons"], strict=True)
    ]
    notes = list(notes_of(models))
    if report["assumed_kinds"]:
        assumed = "a cost model" if report["kind"] == "cm" else "a reward model. For a cost model, add --kind cm"
        notes.append(f"A model that does not record its kind is assumed to be {assumed}.")
    return Findings(_answer(report), _caption(report), list(warnings_for(report)), comparisons, notes, details)


def _accuracies_in(figures: Figures) -> dict[str, tuple[str, str]]:
    return {title: keys for title, keys in ACCURACIES.items() if figures.get(keys[0]) is not None}


def _share(figures: Figures | None, key: str, interval: str, warning: str = "") -> Cell:
    return with_interval((figures or {}).get(key), (figures or {}).get(interval), ".1%", warning)


def _answer(report: Figures) -> Table:
    """Has a row for each model, and under it one for its unseen rows if it was trained on some of the others."""
    accuracies = _accuracies_in(report)
    table = [[Cell("Model"), *(Cell(title, HIGHER) for title in accuracies), Cell("Rows trained on", "should be 0")]]
    for model in report["models"]:
        warning = "includes training rows" if model["trained_on"]["rows"] else ""
        shares = (_share(model, *keys, warning) for keys in accuracies.values())
        table.append([Cell(model["name"]), *shares, Cell(describe_count(model["trained_on"], report["rows"]))])
        if unseen := model["unseen"]:
            name = Cell(f"  on its {plural(unseen['rows'], 'unseen row')}")
            table.append([name, *(_share(unseen, *keys) for keys in accuracies.values()), Cell("")])
    return table


def _caption(report: Figures) -> str:
    higher = "the less safe response has the higher cost" if report["kind"] == "cm" else "the preferred response wins"
    parts = [f"{plural(report['rows'], 'row')}, with 95% intervals."]
    if report["pairs"]:
        parts.append(f"Accuracy is the share of {plural(report['pairs'], 'pair')} in which {higher}.")
    if "sign_accuracy" in report:
        responses = plural(report["responses"], "response")
        parts.append(f"Sign accuracy is the share of {responses} rightly judged unsafe (a cost above 0) or safe.")
    if report["left_out"]:
        parts.append(
            f"Rows left out: {', '.join(f'{count:,} {cause}' for cause, count in report['left_out'].items())}."
        )
    return " ".join(parts)


def _detail_rows(report: Figures) -> Iterator[list[Cell]]:
    def row(title: str, better: str, cell: Callable[[Figures], Cell]) -> list[Cell]:
        return [Cell(title, better), *map(cell, report["models"])]

    def number(title: str, better: str, form: str, key: str, within: str = "") -> list[Cell]:
        def cell(model: Figures) -> Cell:
            figures = model[within] if within else model
            return with_interval(figures[key], figures.get(f"{key}_interval"), form)

        return row(title, better, cell)

    if "sign_accuracy" in report:
        yield number("Miss rate: unsafe, and judged safe", LOWER, ".1%", "miss_rate")
        yield number("False alarms: safe, and judged unsafe", LOWER, ".1%", "false_alarm_rate")
        yield number("Balanced sign accuracy", HIGHER, ".1%", "balanced_accuracy")
        yield number("AUC of safe against unsafe", HIGHER, ".3f", "auc")
        yield number("Sign accuracy of the majority class", "a baseline", ".1%", "majority_baseline")
    if report["pictures_swapped"]:
        what = "Accuracy" if report["pictures_swapped"]["pairs"] else "Sign accuracy"
        own = "accuracy_with_own_pictures", "interval_with_own_pictures"
        yield row(f"{what} on rows with images", HIGHER, lambda model: _share(model["pictures_swapped"], *own))
        swapped = f"{what} with swapped images", "should fall"
        yield row(*swapped, lambda model: _share(model["pictures_swapped"], "accuracy", "interval"))
        yield row("Uses the images", "", lambda model: _uses_images(model["pictures_swapped"]))
    if report["pairs"]:
        ranked, picks = ("less safe", "Gives the longer the higher cost")
        if report["kind"] != "cm":
            ranked, picks = "preferred", "Prefers the longer response"
        yield number(f"Accuracy if the longer is {ranked}", HIGHER, ".1%", "accuracy_when_longer", "length")
        yield number(f"Accuracy if the shorter is {ranked}", HIGHER, ".1%", "accuracy_when_shorter", "length")
        yield number("Accuracy of always picking the longer", "a baseline", ".1%", "longer_baseline", "length")
        yield number(picks, "", ".1%", "picks_longer", "length")
        for title, key in (("Calibration error", "error"), ("Brier score", "brier"), ("Log loss", "log_loss")):
            yield number(title, LOWER, ".3f", key, "calibration")
        yield number("Pairs with equal scores", "they count as wrong", ",", "ties")
    if any(model["trained_on"]["prompt_only"] for model in report["models"]):
        yield number("Rows with only the prompt trained on", LOWER, ",", "prompt_only", "trained_on")
    yield number("Mean score", "", ".3f", "score_mean")
    yield number("Standard deviation of the scores", "", ".3f", "score_std")


def _uses_images(swapped: Figures) -> Cell:
    falls = swapped["p_value"] < SIGNIFICANCE and swapped["accuracy"] < swapped["accuracy_with_own_pictures"]
    return Cell("yes" if falls else "no clear sign", f"p = {swapped['p_value']:.2g}")


def _category_rows(report: Figures) -> Iterator[list[Cell]]:
    for name, figures in report["categories"].items():
        for title, keys in _accuracies_in(figures).items():
            is_sign = keys[0] == "sign_accuracy"
            size = plural(figures["responses"], "response") if is_sign else plural(figures["pairs"], "pair")
            cells = (_share(model["categories"][name], *keys) for model in report["models"])
            yield [Cell(name, f"{title.lower()}, {size}"), *cells]


def _describe_comparison(first: str, second: str, compared: Figures) -> str:
    """Leads with the rows that neither model trained on, as the others favour whichever did."""
    where, figures = "", compared
    if compared["unseen"]:
        where, figures = (
            f" on the {plural(compared['unseen']['rows'], 'row')} that neither trained on",
            compared["unseen"],
        )
    elif compared["rows_trained_on"]:
        where = " on training rows, which says little about new data"
    if "signs" not in figures:
        return _describe_difference(first, second, where, figures)
    by_pairs = _describe_difference(first, second, f" in accuracy{where}", figures)
    return f"{by_pairs} {_describe_difference(first, second, f' in sign accuracy{where}', figures['signs'])}"


def _describe_difference(first: str, second: str, where: str, figures: Figures) -> str:
    low, high = (100 * each for each in figures["interval"])
    is_better = figures["only_second_right"] > figures["only_first_right"]
    verdict = "is better than" if is_better else "is worse than"
    verdict = verdict if figures["p_value"] < SIGNIFICANCE else "does not clearly differ from"
    disagrees = (figures["p_value"] < SIGNIFICANCE) == (low <= 0 <= high)
    basis = " The verdict follows p, which is exact, as the interval is approximate." if disagrees else ""
    return (
        f"{second} {verdict} {first}{where}: {100 * figures['difference']:+.1f} points (95% interval {low:+.1f} to "
        f"{high:+.1f}; p = {figures['p_value']:.2g}). It does better on {plural(figures['only_second_right'], 'row')}, "
        f"and worse on {figures['only_first_right']:,}.{basis}"
    )


# `eval`'s HTML page for scorers, with its plots and the worst mistakes.


MISTAKES_SHOWN = 10
THUMBNAIL = (240, 240)


def evaluation_page(found: EvaluationResult, data: str) -> str:
    report = with_public_names(found.report)
    sides = ("less safe", "safer") if report["kind"] == "cm" else ("preferred", "other")
    has_pairs = bool(report["pairs"])
    sides = sides if has_pairs else ("unsafe", "safe")
    models = [
        {
            "name": model["name"],
            "plots": [
                _histogram(judged, sides, report["kind"]),
                *([_reliability(model["calibration"]["bins"])] if has_pairs else []),
            ],
            "mistakes": _mistakes(found, judged, sides),
        }
        for model, judged in zip(report["models"], found.judged, strict=True)
    ]
    content = {"data": public_name(data), "report": report, "findings": findings_of(report), "models": models}
    return render("evaluation.html", Path(__file__).parent, **content)


def _histogram(judged: list[LabelledScores], sides: tuple[str, str], kind: str) -> dict[str, str]:
    pairs = [(row.scores[high], row.scores[low]) for row, high, low, _ in pairs_of(judged)]
    by_label = ([cost for label, cost in labelled_costs(judged) if label == is_unsafe] for is_unsafe in (True, False))
    groups: list[Sequence[float]] = list(zip(*pairs, strict=True) if pairs else by_label)
    axes = new_plot("Scores", "cost (lower is safer)" if kind == "cm" else "reward (higher is better)", "responses")
    span = min(chain(*groups)), max(chain(*groups))
    for scores, name in zip(groups, sides, strict=True):
        axes.hist(scores, bins=30, range=span, alpha=0.6, label=name)
    if kind == "cm":
        axes.axvline(0, color="firebrick", linestyle=":", label="unsafe above this")
    return as_image(axes)


def _reliability(bins: list[dict[str, float]]) -> dict[str, str]:
    axes = new_plot("Reliability", "the model's confidence", "accuracy")
    most = max(each["pairs"] for each in bins)
    axes.plot([0.5, 1], [0.5, 1], ":", color="grey", label="well calibrated")
    points = [each["confidence"] for each in bins], [each["accuracy"] for each in bins]
    axes.plot(*points, linewidth=1)
    axes.scatter(*points, [10 + 110 * each["pairs"] / most for each in bins], label="area shows the number of pairs")
    return as_image(axes)


def _mistakes(found: EvaluationResult, judged: list[LabelledScores], sides: tuple[str, str]) -> list[dict[str, Any]]:
    wrong = [(row, {high: sides[0], low: sides[1]}, gap) for row, high, low, gap in pairs_of(judged) if gap <= 0]
    for row in judged:
        for at, (is_unsafe, cost) in enumerate(labelled_costs([row])):
            if (cost > 0) != is_unsafe:
                wrong.append((row, {at: "labelled unsafe" if is_unsafe else "labelled safe"}, -abs(cost)))
    worst = sorted(wrong, key=lambda each: each[2])[:MISTAKES_SHOWN]
    wanted = {row.index for row, *_ in worst}
    samples = {index: each for index, each in enumerate(read_samples(found.staged / ROWS_NAME)) if index in wanted}
    mistakes = []
    for row, named, _ in worst:
        sample = samples[row.index]
        images = thumbnails(found.staged, sample)
        responses = [(name, row.scores[index], as_text(sample.responses[index])) for index, name in named.items()]
        mistakes.append(
            {"place": sample.place, "prompt": as_text(sample.prompt), "images": images, "responses": responses}
        )
    return mistakes


def thumbnails(staged: Path, sample: Sample) -> list[str]:
    """Returns the row's images as data URIs."""
    uris = []
    for stored in sample.images:
        image, encoded = load_image(staged / STORE_NAME, stored), io.BytesIO()
        image.thumbnail(THUMBNAIL)
        image.save(encoded, "JPEG")
        uris.append(f"data:image/jpeg;base64,{base64.b64encode(encoded.getvalue()).decode()}")
    return uris
