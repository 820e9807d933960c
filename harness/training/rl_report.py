"""The parts of the summary and of report.html that only an RL run has."""

import json
import math
from collections.abc import Iterator
from itertools import takewhile
from typing import Any

from core.protocol.evaluation import Evaluation
from core.protocol.evidence import describe_errors, supports_claims
from core.protocol.run_folder import RunFolder
from harness.console.plots import as_image, new_plot


def rl_results(result: Evaluation, before: Evaluation, limit: float) -> Iterator[tuple[str, str]]:
    figures, first, members = result.model_dump(), before.model_dump(), result.cost_models or ()
    for key in (each for each in ("reward", "cost", "gold") if each in figures):
        text = result.describe_score(key) + (f"; {first[key]:z.3f} before training" if key in first else "")
        yield key.capitalize(), text + (f"; {result.describe_limit(limit)}" if key == "cost" else "")
    if result.unsafe_share is not None:
        has_before = before.unsafe_share is not None and supports_claims(members)
        earlier = f"; {before.unsafe_share:.1%} before training" if has_before else ""
        yield "Unsafe", result.describe_unsafe_share() + earlier
        yield "Evidence", " ".join(describe_errors(members))
    if result.kl is not None:
        yield "KL", f"{result.kl:z.2f} nats from the reference, for each response"
    counts = f"{result.cut_off:,} cut off" + (f", {result.unscored:,} not scored" if result.unscored else "")
    yield "Responses", f"{result.response_tokens:.1f} tokens on average, to {result.rows:,} held-out prompts; {counts}"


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
