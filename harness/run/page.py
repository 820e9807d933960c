"""report.html: a run's curves, recipe and provenance. It holds no text of the data, but for RL's sample responses."""

import json
import shlex
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from statistics import fmean
from typing import Any

from core.base.documents import write_atomically
from core.stored.run_folder import RunFolder
from harness.receipts.changes import labelled
from harness.receipts.measurements import find_best, headline, read_history, read_metrics
from harness.receipts.record import Attempt
from harness.receipts.statement import Receipt
from harness.report.pages import render
from harness.report.plots import as_image, new_plot
from harness.report.reporter import Reporter
from harness.run.preflight import is_used
from harness.run.summary import overoptimization_plot, results_of, sample_responses

KINDS = {
    "rm": "Reward model",
    "cm": "Cost model",
    "sft": "SFT policy",
    "dpo": "DPO policy",
    "grpo": "GRPO policy",
    "ppo": "PPO policy",
}
CURVES = {
    "reward": "Reward (higher is better)",
    "cost": "Cost (lower is better)",
    "lambda": "Lagrange multiplier λ",
    "kl": "KL from the reference (nats per response)",
    "response_tokens": "Response length (tokens)",
    "accuracy": "Accuracy (higher is better)",
    "sign_accuracy": "Sign accuracy (higher is better)",
    "loss": "Loss (lower is better)",
    "reward_critic_loss": "Reward critic's loss",
    "cost_critic_loss": "Cost critic's loss",
    "sft_loss": "SFT term",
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
        (key, value if isinstance(value, str) else json.dumps(value))
        for key, value in receipt.recipe.by_key().items()
        if is_used(key, receipt.kind)
    ]
    is_rl = receipt.kind.is_rl
    return render(
        "run.html",
        Path(__file__).parent,
        receipt=receipt,
        record=receipt.record,
        kind=receipt.kind,
        results=_results(receipt, run),
        parts=list(_parts(receipt.record.data or {})),
        unit="step" if is_rl else "update",
        plots=list(_plots(run, receipt)),
        samples=sample_responses(run) if is_rl else [],
        sections=[list(section) for _, section in groupby(keys, lambda each: each[0].partition(".")[0])],
        attempts=list(map(_describe_attempt, receipt.record.attempts)),
        inputs=[
            (name + (" (pinned)" if receipt.inputs[name]["annotations"]["pinned"] else ""), digest)
            for name, digest in inputs.items()
        ],
        images=len(receipt.inputs) - len(inputs),
    )


def _parts(data: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    for split in (each for each in ("train", "eval", "sft") if each in data):
        yield split, data[split]
        for name, own in data.get("sets", {}).items() if split != "sft" else ():
            yield f"{split}: {name}" + (f", weight {own['weight']:g}" if split == "train" else ""), own[split]


def _results(receipt: Receipt, run: RunFolder) -> list[tuple[str, Any]]:
    if not (metrics := receipt.record.metrics):
        return []
    others = {"loss": "Loss", "score_mean": "Mean score", "score_std": "Deviation"}
    results: dict[str, Any] = dict(results_of(run, receipt, lambda path: f"{path.relative_to(run.root)}/"))
    return list(
        (
            results | {name: metrics[key] for key, name in others.items() if key in metrics and name not in results}
        ).items()
    )


def _plots(run: RunFolder, receipt: Receipt) -> Iterator[dict[str, str]]:
    rows = list(read_metrics(run).values())
    evaluations = read_history(run)
    history, best = [each.model_dump() for each in evaluations], find_best(run, receipt, evaluations)
    judged_by = headline(best.evaluation) if best else None
    yield from overoptimization_plot(history)
    for key, title in CURVES.items():
        if points := [(row["step"], row[key]) for row in rows if key in row]:
            # The accuracy of a single batch is noisy, so it is averaged even when there are few points.
            size, means = smoothed(points, is_noisy="accuracy" in key)
            title = "Loss" if key == "loss" and receipt.kind.is_rl else title  # a policy loss has no better end
            axes = new_plot(title, "step" if receipt.kind.is_rl else "update")
            label = "training" + (f", mean of {size}" if size > 1 else "")
            axes.plot(*zip(*means, strict=True), "-" if len(means) > 1 else ".", linewidth=1, label=label)
            # An evaluation only repeats the multiplier.
            if key != "lambda" and (held_out := [(each["step"], each[key]) for each in history if key in each]):
                axes.plot(*zip(*held_out, strict=True), "o--", linewidth=1, label="held out")
            if best and judged_by and judged_by[0] == key:
                axes.plot(best.evaluation.step, judged_by[1], "*", color="black", markersize=11, label="best")
            if key == "cost":
                axes.axhline(receipt.recipe.cost.limit, color="firebrick", linestyle=":", label="limit")
            yield as_image(axes)


def smoothed(points: list[tuple[int, float]], is_noisy: bool) -> tuple[int, list[list[float]]]:
    """Returns how many consecutive points each mean covers, and the means."""
    size = max(-(-len(points) // MAX_POINTS), min(10, -(-len(points) // 10)) if is_noisy else 1)
    return size, [list(map(fmean, zip(*points[at : at + size], strict=True))) for at in range(0, len(points), size)]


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
