"""What a finished run says last."""

import math
from pathlib import Path

from harness.request import Request
from harness.terminal import say, say_table
from trainer.recipe.schema import TINY_MODEL
from trainer.results import EvaluationReport
from trainer.run_folder import RunFolder


def say_summary(request: Request, run: RunFolder, aside: bool) -> None:
    rows = []
    is_above_chance = True
    if run.evaluation.exists():
        report = EvaluationReport.read(run.evaluation)
        low, high = wilson_interval(report.accuracy, report.pairs)
        is_above_chance = low > 0.5
        interval = f"95% interval {low:.1%} to {high:.1%}"
        rows.append(("Accuracy", f"{report.accuracy:.1%} on {report.pairs:,} held-out pairs ({interval})"))
        if report.sign_accuracy is not None:
            rows.append(("Sign", f"{report.sign_accuracy:.1%} of responses are on the right side of zero"))
    else:
        rows.append(("Accuracy", "not measured, as no rows were held out"))
    rows += [("Model", shown(run.model)), ("Receipt", shown(run.receipt))]
    if request.recipe.model.source == TINY_MODEL:
        advice = f"train on your own pairs: scorewright train {request.kind} --recipe smollm2-135m data.train=FILE"
    elif not is_above_chance:
        advice = "that is not clearly above chance: try more pairs, more epochs or another optimizer.lr"
    else:
        advice = f"score with it: the code is in {shown(run.model / 'README.md')}"
    say("", aside=True)
    say_table([*rows, ("Next", advice)], aside)


def shown(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def wilson_interval(share: float, count: int) -> tuple[float, float]:
    z = 1.959964
    centre = share + z**2 / (2 * count)
    spread = z * math.sqrt(share * (1 - share) / count + z**2 / (4 * count**2))
    scale = 1 + z**2 / count
    return max(0.0, (centre - spread) / scale), min(1.0, (centre + spread) / scale)
