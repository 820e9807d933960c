"""The parts of the report. A part's docstring is its title on the page."""

import json
import subprocess
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from benchmarks.gpu_report.trial import PAIRS, Trial
from benchmarks.measuring import COMMAND, ROOT, read_lines, run_side, scorewright
from benchmarks.updates import LOSS_TOLERANCE, LR, WARM_UP
from core.base.hashing import sha256_of_file
from harness.estimates.fit import ADVISED_FRACTION
from harness.receipts.statement import Receipt
from harness.report.terminal import byte_size, plural

FP32_BOUND = 1e-4
BF16_FACTOR = 3
"""In bf16 both sides round, so ours may be this many times as far from fp32 as plain transformers is."""
SAMPLED_ON_A_GPU = {"prompts": 8, "responses": 8, "new_tokens": 256}
SAMPLED_ON_A_CPU = {"prompts": 2, "responses": 4, "new_tokens": 16}


@dataclass(frozen=True)
class Finding:
    status: Literal["passed", "failed", "measured", "error"]
    summary: str
    figures: dict[str, Any] = field(default_factory=dict)


def parity(trial: Trial) -> Finding:
    """Scores and gradients against plain transformers"""
    found = run_side(trial.settings, "parity", {"model": trial.small.model, "batches": trial.batches})
    figures = {name: value for name, value in found.items() if name.endswith("_error")}
    holds = max(figures["fp32_score_error"], figures["fp32_gradient_error"]) <= FP32_BOUND
    summary = "In fp32, scores differ by {fp32_score_error:.1e} and gradients by {fp32_gradient_error:.1e}."
    if "bf16_score_error" in figures:
        summary += (
            " In bf16, gradients are {bf16_gradient_error:.1e} from fp32's; plain, {plain_bf16_gradient_error:.1e}."
        )
        for name in ("bf16_score_error", "bf16_gradient_error"):
            holds &= figures[name] <= BF16_FACTOR * figures[f"plain_{name}"]
    return _with_kernel(Finding("passed" if holds else "failed", summary.format(**figures), figures), found)


def _with_kernel(finding: Finding, side: dict[str, Any]) -> Finding:
    """Figures that come from plain attention say nothing of the kernel that was meant, so a fallback is a failure."""
    figures = finding.figures | {"attention": side["attention"]}
    if side["fallback"]:
        reason = side["fallback"].removeprefix("warning: ")
        return Finding("failed", f"It fell back to plain attention: {reason} {finding.summary}", figures)
    return Finding(finding.status, f"{finding.summary} Attention is {side['attention']}.", figures)


def speed(trial: Trial) -> Finding:
    """Our updates a second"""
    work, rate = trial.wide.work, _rate(trial.ours)
    figures: dict[str, Any] = {"layers": work.layers, "width": work.width, "pairs_in_update": PAIRS}
    figures |= {"timed_updates": trial.settings.updates, "updates_per_second": rate}
    summary = f"{rate:.2f} updates a second, with {plural(work.layers, 'layer')} of width {work.width:,}."
    return _with_kernel(Finding("measured", summary, figures), trial.ours)


def sampling(trial: Trial) -> Finding:
    """Sampling's speed, and its log-probabilities against the trainer's"""
    sizes = SAMPLED_ON_A_GPU if trial.gpu else SAMPLED_ON_A_CPU
    found = run_side(trial.settings, "sampling", {"model": trial.wide.model, "batches": trial.batches, **sizes})
    figures = {name: value for name, value in found.items() if name != "fallback"} | {"new_tokens": sizes["new_tokens"]}
    holds = found["mean_log_prob_gap"] <= max(FP32_BOUND, BF16_FACTOR * found["trainers_mean_gap_to_fp32"])
    summary = (
        "{tokens_per_second:,.0f} tokens a second, over {sequences} sequences. Their log-probabilities differ from "
        "the trainer's by {mean_log_prob_gap:.1e} on average, and by at most {largest_log_prob_gap:.1e}."
    )
    return _with_kernel(Finding("passed" if holds else "failed", summary.format(**figures), figures), found)


def published(trial: Trial) -> Finding:
    """Updates a second against the published method"""
    return _against_baseline(trial, checkpointing=True)


def no_checkpointing(trial: Trial) -> Finding:
    """Updates a second against the same without checkpointing"""
    return _against_baseline(trial, checkpointing=False)


def _against_baseline(trial: Trial, checkpointing: bool) -> Finding:
    task = {"model": trial.wide.model, "batches": trial.batches, "lr": LR, "checkpointing": checkpointing}
    theirs, figures = run_side(trial.settings, "baseline", task), trial.obtained
    figures |= {"baseline_updates_per_second": _rate(theirs), "baseline_peak_bytes": theirs["peak_bytes"]}
    figures["ratio"] = _rate(trial.ours) / _rate(theirs)
    figures["first_loss_difference"] = abs(trial.ours["losses"][0] - theirs["losses"][0])
    if figures["first_loss_difference"] > LOSS_TOLERANCE[trial.settings.precision]:
        return Finding("failed", "The two sides do not compute the same loss, so their speeds do not compare.", figures)
    summary = (
        "The baseline makes {baseline_updates_per_second:.2f} updates a second. Our rate is {ratio:.2f} times that."
    )
    return Finding("measured", summary.format(**figures), figures)


def _rate(side: dict[str, Any]) -> float:
    return len(side["seconds"][WARM_UP:]) / float(sum(side["seconds"][WARM_UP:]))


def matrix_rate(trial: Trial) -> Finding:
    """Our share of the device's matrix-product rate"""
    figures = trial.obtained
    figures["matrix_tflops"] = run_side(trial.settings, "matrix_rate", {})["rate"] / 1e12
    wide, seconds = trial.wide, sum(trial.ours["seconds"][WARM_UP:])
    timed = wide.lengths_of(wide.timed(trial.settings, 0))
    figures["tflops"] = sum(map(wide.work.shared, timed)) / seconds / 1e12
    figures["share"] = figures["tflops"] / figures["matrix_tflops"]
    summary = "{tflops:.3g} TFLOP/s, which is {share:.0%} of a large matrix product's {matrix_tflops:.3g}."
    return Finding("measured", summary.format(**figures), figures)


def memory(trial: Trial) -> Finding:
    """Peak memory against the plan and the rehearsal"""
    ours, figures = trial.ours, trial.obtained
    figures["measured_bytes"] = ours["device_bytes"] or ours["peak_bytes"]
    if trial.gpu:
        figures["reserved_by_torch_bytes"] = ours["peak_bytes"]
    command = [*COMMAND, "plan", *map(str, ours["arguments"]), "--rehearse", "--json"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    plan = json.loads(done.stdout)
    figures["planned_bytes"] = plan["gpu_bytes"] or plan["host_bytes"]
    figures["rehearsed_bytes"] = sum(plan["rehearsal"]["at_peak"].values())
    measured, planned, rehearsed = (byte_size(figures[f"{way}_bytes"]) for way in ("measured", "planned", "rehearsed"))
    if not trial.gpu:  # at this size the process is nearly all libraries
        summary = f"The process took {measured}. The plan said {planned}, and the rehearsal {rehearsed} of tensors."
        return Finding("measured", summary, figures)
    summary = f"The driver counted {measured}. The plan said {planned}, and the rehearsal {rehearsed}."
    is_within_margin = ADVISED_FRACTION * figures["measured_bytes"] <= figures["planned_bytes"]
    return Finding("passed" if is_within_margin else "failed", summary, figures)


def twice(trial: Trial) -> Finding:
    """The same bits in two runs"""
    return compare_bits(trial.unbroken, trial.train("again"))


def killed(trial: Trial) -> Finding:
    """The same bits after a kill and a resume"""
    unbroken, run = trial.unbroken, trial.train_and_kill("killed")
    killed_after = len(read_lines(run / "metrics.jsonl"))
    scorewright("resume", run, *trial.settings.device_options)
    resumed_after = Receipt.read(run / "receipt.json").record.attempts[-1].start_step
    if not 0 < (resumed_after or 0) < len(read_lines(run / "metrics.jsonl")):
        raise RuntimeError("the kill did not fall between a checkpoint and the end, so it shows nothing.")
    found = compare_bits(unbroken, run)
    summary = f"Killed after update {killed_after}, and resumed after {resumed_after}. {found.summary}"
    return Finding(
        found.status, summary, found.figures | {"killed_after": killed_after, "resumed_after": resumed_after}
    )


def compare_bits(first: Path, second: Path) -> Finding:
    updates = [
        [(row["loss"], row["fingerprint"]) for row in read_lines(run / "metrics.jsonl")] for run in (first, second)
    ]
    differing = next((step for step, (one, other) in enumerate(zip(*updates, strict=True), 1) if one != other), None)
    weights = [[sha256_of_file(path) for path in sorted(run.glob("model/*.safetensors"))] for run in (first, second)]
    is_same = bool(weights[0]) and weights[0] == weights[1]
    figures = {"updates": len(updates[0]), "first_differing_update": differing, "same_weights": is_same}
    if differing or not is_same:
        return Finding("failed", f"Update {differing} differs." if differing else "The weights differ.", figures)
    return Finding("passed", f"All {len(updates[0])} updates and the weights are identical.", figures)


PARTS: dict[str, Callable[[Trial], Finding]] = {
    part.__name__: part
    for part in (parity, speed, sampling, published, no_checkpointing, matrix_rate, memory, twice, killed)
}
