"""Puts `eval`'s metrics of scorers into tables and sentences."""

from collections.abc import Callable, Iterator
from typing import Any

from harness.console.units import plural
from harness.scoring.evaluation import warnings_for
from harness.scoring.overlap import describe_count, notes_of
from harness.scoring.tables import HIGHER, LOWER, Cell, Findings, Table, short_names, with_interval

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
