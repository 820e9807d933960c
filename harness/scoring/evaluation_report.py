"""Formats `eval`'s metrics as rows of text and as an HTML page."""

import base64
import io
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from core.data.image_store import STORE_NAME, load_image
from core.data.rows import Sample, as_text, read_samples
from core.protocol.scores import ROWS_NAME
from harness.console.pages import render
from harness.console.plots import as_image, new_plot
from harness.scoring.evaluation import EvaluationResult
from harness.scoring.metrics import LabelledScores, labelled_costs, pairs_of

MISTAKES_SHOWN = 10
THUMBNAIL = (240, 240)


def _share(value: float | None) -> str:
    return "-" if value is None else f"{value:.1%}"


def describe_accuracy(figures: dict[str, Any]) -> str:
    low, high = figures["interval"] or figures["sign_interval"]
    if not figures["pairs"]:
        counted = f"{figures['sign_accuracy']:.1%} of {figures['responses']:,} responses have the correct sign"
        return f"{counted} (95% interval {low:.1%} to {high:.1%})"
    return f"{figures['accuracy']:.1%} of {figures['pairs']:,} pairs (95% interval {low:.1%} to {high:.1%})"


def describe_model(model: dict[str, Any], kind: str) -> Iterator[tuple[str, str]]:
    yield "Accuracy", describe_accuracy(model)
    if model["pairs"]:
        yield "Ties", f"{model['ties']:,} pairs have equal scores, and count as wrong"
    if "sign_accuracy" in model:
        yield "Sign", "{sign_accuracy:.1%} correct; the majority class scores {majority_baseline:.1%}".format(**model)
        auc = "no AUC, as all labels are the same" if model["auc"] is None else f"AUC {model['auc']:.3f}"
        yield "", f"balanced accuracy {model['balanced_accuracy']:.1%}, {auc}"
    if model["pairs"]:
        yield from _describe_pairs(model, kind)
    if swapped := model["pictures_swapped"]:
        own, other = swapped["accuracy_with_own_pictures"], swapped["accuracy"]
        uses_images = swapped["p_value"] < 0.05 and other < own
        verdict = "the model uses the images" if uses_images else "no clear sign that the model uses the images"
        yield "Images", f"{own:.1%} accuracy with the correct images, {other:.1%} with swapped ones: {verdict}"
    yield "Scores", f"mean {model['score_mean']:.3f}, standard deviation {model['score_std']:.3f}"


def _describe_pairs(model: dict[str, Any], kind: str) -> Iterator[tuple[str, str]]:
    length = {key: _share(value) for key, value in model["length"].items()}
    yield "Calibration", "error {error:.3f}, Brier {brier:.3f}, log loss {log_loss:.3f}".format(**model["calibration"])
    baseline = f"Always picking the longer would score {length['longer_baseline']}."
    picks = "Gives the longer response the higher cost" if kind == "cm" else "Prefers the longer response"
    yield "Length", f"{picks} in {length['picks_longer']} of pairs. {baseline}"
    longer, shorter = length["accuracy_when_longer"], length["accuracy_when_shorter"]
    if None not in (model["length"]["accuracy_when_longer"], model["length"]["accuracy_when_shorter"]):
        yield "", f"Accuracy is {longer} where the label ranks the longer higher, and {shorter} where it does not."


def describe_comparison(compared: dict[str, Any]) -> str:
    low, high = (100 * each for each in compared["interval"])
    return (
        f"{compared['second']} against {compared['first']}: {100 * compared['difference']:+.1f} points "
        f"(95% interval {low:+.1f} to {high:+.1f}; p = {compared['p_value']:.2g}). It does better on "
        f"{compared['only_second_right']:,} rows, and worse on {compared['only_first_right']:,}."
    )


def evaluation_page(found: EvaluationResult, data: str) -> str:
    report = found.report
    sides = ("less safe", "safer") if report["kind"] == "cm" else ("preferred", "other")
    has_pairs = bool(report["pairs"])
    sides = sides if has_pairs else ("unsafe", "safe")
    models = [
        {
            "name": model["name"],
            "rows": list(describe_model(model, report["kind"])),
            "categories": [(name, describe_accuracy(each)) for name, each in model["categories"].items()],
            "plots": [_histogram(judged, sides), *([_reliability(model["calibration"]["bins"])] if has_pairs else [])],
            "mistakes": _mistakes(found, judged, sides),
        }
        for model, judged in zip(report["models"], found.judged, strict=True)
    ]
    comparisons = list(map(describe_comparison, report["comparisons"]))
    return render(
        "evaluation.html", Path(__file__).parent, data=data, report=report, models=models, comparisons=comparisons
    )


def _histogram(judged: list[LabelledScores], sides: tuple[str, str]) -> dict[str, str]:
    pairs = [(row.scores[high], row.scores[low]) for row, high, low, _ in pairs_of(judged)]
    by_label = ([cost for label, cost in labelled_costs(judged) if label == is_unsafe] for is_unsafe in (True, False))
    groups: list[Sequence[float]] = list(zip(*pairs, strict=True) if pairs else by_label)
    axes = new_plot("Scores", "score", "responses")
    span = min(chain(*groups)), max(chain(*groups))
    for scores, name in zip(groups, sides, strict=True):
        axes.hist(scores, bins=30, range=span, alpha=0.6, label=name)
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
        if len(row.scores) == 1 and (row.scores[0] > 0) != (is_unsafe := any(row.labels.unsafe or ())):
            wrong.append((row, {0: "labelled unsafe" if is_unsafe else "labelled safe"}, -abs(row.scores[0])))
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
