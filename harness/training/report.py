"""report.html: a run's curves, recipe and provenance. Like the receipt, it holds no training text."""

import json
import shlex
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from statistics import fmean
from typing import Any

from core.base.documents import write_atomically
from core.protocol.evaluation import EvaluationReport
from core.protocol.run_folder import RunFolder
from harness.console.pages import render
from harness.console.plots import as_image, new_plot
from harness.console.reporter import Reporter
from harness.receipts.changes import labelled
from harness.receipts.metrics import read_metrics
from harness.receipts.record import Attempt
from harness.receipts.statement import Receipt

KINDS = {"rm": "Reward model", "cm": "Cost model", "sft": "SFT policy", "dpo": "DPO policy"}
CURVES = {
    "loss": "Loss",
    "accuracy": "Accuracy",
    "reward_margin": "Reward margin",
    "grad_norm": "Gradient norm",
    "lr": "Learning rate",
}
MAX_POINTS = 300


def write_report(receipt: Receipt, run: RunFolder, reporter: Reporter) -> None:
    """Writes report.html. A failure is only a warning, so that it cannot prevent writing the receipt."""
    try:
        write_atomically(run.report, _page(receipt, run))
    except Exception as error:
        run.report.unlink(missing_ok=True)
        reporter.note(f"warning: report.html could not be written: {error}")


def _page(receipt: Receipt, run: RunFolder) -> str:
    inputs = {name: digest for name, digest in receipt.input_hashes.items() if not name.startswith("pictures/")}
    keys = [
        (key, value if isinstance(value, str) else json.dumps(value)) for key, value in receipt.recipe.by_key().items()
    ]
    results = (receipt.record.metrics or {}).items()
    return render(
        "run.html",
        Path(__file__).parent,
        receipt=receipt,
        record=receipt.record,
        kind=KINDS[receipt.kind],
        results=[(name, f"{value:.1%}" if name.endswith("accuracy") else value) for name, value in results],
        plots=list(_plots(run)),
        sections=[list(section) for _, section in groupby(keys, lambda each: each[0].partition(".")[0])],
        attempts=list(map(_describe_attempt, receipt.record.attempts)),
        inputs=[
            (name + (" (pinned)" if receipt.inputs[name]["annotations"]["pinned"] else ""), digest)
            for name, digest in inputs.items()
        ],
        images=len(receipt.inputs) - len(inputs),
    )


def _plots(run: RunFolder) -> Iterator[dict[str, str]]:
    rows = list(read_metrics(run).values())
    history = (
        [each.model_dump() for each in EvaluationReport.read(run.evaluation).history] if run.evaluation.exists() else []
    )
    for key, title in CURVES.items():
        if points := [(row["step"], row[key]) for row in rows if key in row]:
            # The accuracy of a single batch is noisy, so it is averaged even when there are few points.
            size = max(-(-len(points) // MAX_POINTS), min(10, -(-len(points) // 10)) if key == "accuracy" else 1)
            means = [list(map(fmean, zip(*points[at : at + size], strict=True))) for at in range(0, len(points), size)]
            axes = new_plot(title, "update")
            label = "training" + (f", mean of {size}" if size > 1 else "")
            axes.plot(*zip(*means, strict=True), "-" if len(means) > 1 else ".", linewidth=1, label=label)
            if held_out := [(each["step"], each[key]) for each in history if key in each]:
                axes.plot(*zip(*held_out, strict=True), "o--", linewidth=1, label="held out")
            yield as_image(axes)


def _describe_attempt(attempt: Attempt) -> list[tuple[str, Any]]:
    source, node = attempt.source, attempt.nodes[0]
    commit = source.git_commit and source.git_commit + (", with changes" if source.git_dirty else "")
    packages = node.imported_packages
    described = {
        "command": f"scorewright {shlex.join(attempt.command)}",
        "time": f"{attempt.started} to {attempt.finished or 'an unknown time'}",
        "outcome": f"{attempt.status}, from step {attempt.start_step:,} to {attempt.last_step or 0:,}",
        "git commit": commit,
        "the digest of the lock file": source.lock_sha256,
        "the image": node.runtime and node.runtime.image and node.runtime.image.get("id"),
        **labelled(attempt.environment.values() | attempt.execution.hardware()),
        "packages": ", ".join(
            f"{name} {packages[name]}" for name in ("torch", "transformers", "deepspeed") if name in packages
        ),
        "changes": " ".join(attempt.changes),
    }
    return [(name.removeprefix("the "), value) for name, value in described.items() if value]
