"""`eval`'s HTML page for scorers, with its plots and the worst mistakes."""

import base64
import io
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from core.data.image_store import STORE_NAME, load_image
from core.data.rows import Sample, as_text, read_samples
from core.protocol.scores import ROWS_NAME
from harness.console.pages import render
from harness.console.plots import as_image, new_plot
from harness.scoring.evaluation import EvaluationResult
from harness.scoring.evaluation_tables import findings_of
from harness.scoring.metrics import LabelledScores, labelled_costs, pairs_of
from harness.scoring.public_names import public_name, with_public_names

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
