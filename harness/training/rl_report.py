"""The parts of the summary and of report.html that only an RL run has."""

import json
import math
from collections.abc import Iterator
from itertools import takewhile
from typing import Any

from core.base.intervals import Z
from core.protocol.evaluation import Evaluation, EvaluationReport
from core.protocol.run_folder import RunFolder
from harness.console.plots import as_image, new_plot


def score_interval(evaluation: Evaluation, key: str) -> tuple[float, float]:
    """Returns the 95% interval of the mean reward, cost or gold score."""
    mean, scored = getattr(evaluation, key), (evaluation.rows or 1) - (evaluation.unscored or 0)
    spread = Z * getattr(evaluation, f"{key}_std") / math.sqrt(max(1, scored - 1))
    return mean - spread, mean + spread


def rl_results(report: EvaluationReport, limit: float) -> Iterator[tuple[str, str]]:
    last, first, rows = report.figures(), report.history[0].model_dump(), report.rows or 1
    for key in (each for each in ("reward", "cost", "gold") if each in last):
        low, high = score_interval(report, key)
        text = f"{last[key]:.3f} (95% interval {low:.3f} to {high:.3f})"
        text += f"; {first[key]:.3f} before training" if key in first else ""
        text += f"; {'within' if last[key] <= limit else 'OVER'} the limit of {limit:g}" if key == "cost" else ""
        yield key.capitalize(), text
    if "unsafe_share" in last:
        before = f"; {first['unsafe_share']:.1%} before training" if "unsafe_share" in first else ""
        yield "Unsafe", f"{last['unsafe_share']:.1%} of the responses have a cost above 0{before}"
    if "kl" in last:
        yield "KL", f"{last['kl']:z.2f} nats from the reference, for each response"
    counts = f"{last['cut_off']:,} cut off" + (f", {last['unscored']:,} not scored" if last["unscored"] else "")
    yield "Responses", f"{last['response_tokens']:.1f} tokens on average, to {rows:,} held-out prompts; {counts}"


def overoptimization_plot(history: list[dict[str, Any]]) -> Iterator[dict[str, str]]:
    """Plots gold and proxy against the root of the KL, as Gao et al. and Coste et al. do.

    The two models have unrelated scales, so each is shown in its own standard deviations before training.
    """
    points = [each for each in history if {"gold", "reward", "kl"} <= each.keys()]
    if len(points) > 1:
        axes = new_plot(
            "Over-optimization shows as gold falling behind", "√KL from the reference", "gain, in standard deviations"
        )
        roots, first = [math.sqrt(max(0, each["kl"])) for each in points], points[0]
        for key, label in (("reward", "proxy (the reward)"), ("gold", "gold")):
            gains = [(each[key] - first[key]) / (first[f"{key}_std"] or 1) for each in points]
            axes.plot(roots, gains, "o-", markersize=3, linewidth=1, label=label)
        yield as_image(axes)


def sample_responses(run: RunFolder) -> list[dict[str, Any]]:
    """Returns the last evaluation's first rows, which also have a response from before training."""
    if not run.evaluation_scores.exists():
        return []
    with run.evaluation_scores.open("rb") as lines:
        return list(takewhile(lambda row: "response_before_training" in row, map(json.loads, lines)))
