"""A run's summary, for the terminal, train.log and report.html: its results, its files and a next step."""

import json
import math
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import takewhile
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from core.base.intervals import wilson_interval
from core.recipe.schema import TINY_MODEL
from core.stored.evaluation import Evaluation, EvaluationReport
from core.stored.evidence import describe_errors, interval_text, supports_claims
from core.stored.run_folder import RunFolder
from harness.inputs.input import is_built_in
from harness.receipts.measurements import find_best, headline_text, kept_within_limit, read_history, read_metrics
from harness.receipts.statement import Receipt
from harness.report.plots import as_image, new_plot
from harness.report.terminal import plural, short_path

# Reads a supervised run's curves, and says what they show. Where they show nothing clearly, it says nothing.


Diagnosis = Literal["diverged", "overfitted", "still improving", "at chance", "below chance"]
ADVICE: dict[Diagnosis, str] = {
    "diverged": "The training loss rose. Try a lower optimizer.lr.",
    "overfitted": "It has overfitted: it gained on its training rows, and not on the held-out ones. "
    "Try fewer epochs, a lower optimizer.lr or more data.",
    "still improving": "The accuracy is not clearly above chance, and the held-out loss was still falling. "
    "Try more data, more steps or a higher optimizer.lr.",
    "at chance": "The accuracy is not clearly above chance.",
    "below chance": "The accuracy is clearly BELOW chance, so the model prefers the wrong responses. "
    "Check that the training and held-out labels agree, and that it did not start from a scorer of the other kind.",
}
MIN_UPDATES = 8
"""Fewer updates than this make no curve."""
LOSS_RISE, LOSS_FALL, DIVERGENCE = 1.05, 0.99, 1.25
"""Ratios of two losses, beyond which a change is not taken for noise."""
ACCURACY_GAP = 0.15


def diagnose(updates: Sequence[dict[str, Any]], history: Sequence[Evaluation]) -> Diagnosis | None:
    """`updates` are the rows of metrics.jsonl."""
    losses = [each.loss for each in history if each.loss is not None]
    if not losses:
        return None
    last, interval = history[-1], history[-1].accuracy_interval()
    if interval and interval[1] < 0.5:
        return "below chance"
    is_at_chance = interval is not None and interval[0] <= 0.5
    if len(updates) < MIN_UPDATES:
        return "at chance" if is_at_chance else None
    quarter = len(updates) // 4
    early, late = (fmean(row["loss"] for row in part) for part in (updates[:quarter], updates[-quarter:]))
    has_risen = losses[-1] > LOSS_RISE * min(losses)
    if late > DIVERGENCE * early and has_risen:
        return "diverged"
    # In the first epoch every batch is new to the model, so a gap cannot come from memorizing.
    repeated = [row["accuracy"] for row in updates[-quarter:] if "accuracy" in row and row["epoch"] > 1]
    has_gap = bool(interval and repeated and fmean(repeated) > max(interval[1], (last.accuracy or 0) + ACCURACY_GAP))
    if has_gap or (has_risen and late < early and last.epoch > 1):
        return "overfitted"
    if is_at_chance:
        is_falling = len(losses) > 1 and losses[-1] < LOSS_FALL * min(losses[:-1])
        return "still improving" if is_falling else "at chance"
    return None


# Words the held-out figures of each data set in a mix.


FORMS = {
    "accuracy": "accuracy {:.1%}",
    "sign_accuracy": "sign accuracy {:.1%}",
    "loss": "loss {:.4f}",
    "reward": "reward {:z.3f}",
    "cost": "cost {:z.3f}",
    "gold": "gold {:z.3f}",
}


def set_figures(sets: Mapping[str, Mapping[str, float]] | None) -> Iterator[tuple[str, str]]:
    for name, figures in (sets or {}).items():
        shown = ", ".join(form.format(figures[key]) for key, form in FORMS.items() if key in figures)
        yield f"Set {name}", f"{shown}, on {plural(int(figures['rows']), 'row')}"


# The parts of the summary and of report.html that only an RL run has.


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


Rows = Iterator[tuple[str, str]]


def summary_of(run: RunFolder) -> Rows:
    receipt = Receipt.read(run.receipt)
    yield from results_of(run, receipt, short_path)
    is_earlier = kept_within_limit(run, receipt, read_history(run))
    paths = {"Model": run.best_model} if is_earlier else {"Model": run.model, "Adapter": run.adapter}
    paths |= {"Report": run.report, "Receipt": run.receipt}
    yield from ((name, short_path(path)) for name, path in paths.items() if path.exists())
    yield "Next", _next_step(run, receipt)


def results_of(run: RunFolder, receipt: Receipt, shown: Callable[[Path], str]) -> Rows:
    """`shown` words a path in the run folder."""
    if not run.evaluation.exists():
        meets = ", so the policy is not known to meet its cost limit" if receipt.recipe.cost.model else ""
        yield "Result", f"not measured, as no rows were held out{meets}"
        return
    report, limit = EvaluationReport.read(run.evaluation), receipt.recipe.cost.limit
    if kept := kept_within_limit(run, receipt, report.history):
        chosen = "it has the highest held-out reward among the evaluated policies that are not over the cost limit"
        yield "Result", f"{shown(run.best_model)}, from step {kept.step:,}: {chosen}, which flatters these figures"
    result = kept or report
    yield from rl_results(result, report.history[0], limit) if report.loss is None else _supervised_results(report)
    if receipt.kind.higher_is_worse:
        yield "Errors", describe_errors([report])[0]
    yield from set_figures(result.sets)
    if kept:
        last = f"{headline_text(report)} after {plural(report.step, 'step')}"
        yield "Last", f"{last}, in {shown(run.model)}; {report.describe_limit(limit)}"
    elif (best := find_best(run, receipt, report.history)) and best.is_earlier:
        when = plural(best.evaluation.step, "step" if receipt.kind.is_rl else "update")
        where = f"in {shown(best.weights)}" if best.weights else "not kept; checkpoint.keep_best=all would keep it"
        stands = "" if report.cost is None else f"; {best.evaluation.describe_limit(limit)}"
        yield "Best", f"{headline_text(best.evaluation)} after {when}, {where}{stands}"
    history = report.history
    if (
        history[1:]
        and history[0].step == 0
        and all(history[0].merit(limit) > each.merit(limit) for each in history[1:])
    ):
        yield "Before", f"{headline_text(history[0])} before training, which no later evaluation matched"
    if diagnosis := diagnose(list(read_metrics(run).values()), report.history):
        yield "Curves", ADVICE[diagnosis]


def _supervised_results(report: EvaluationReport) -> Rows:
    if report.perplexity is not None:
        before = f"; {report.history[0].loss:.4f} before training" if report.history[0].step == 0 else ""
        yield "Loss", f"{report.loss:.4f} on {report.rows:,} held-out rows{before}"
        yield "Perplexity", f"{report.perplexity:.2f}"
    elif report.accuracy is None and report.sign_accuracy is None:
        yield "Result", "all held-out pairs are ties"
    if interval := report.accuracy_interval():
        yield "Accuracy", f"{report.accuracy:.1%} on {report.pairs:,} held-out pairs ({interval_text(interval, '.1%')})"
    if report.sign_accuracy is not None:
        rows = report.rows or report.pairs
        counted = f"the responses in {rows:,} held-out rows" if report.pairs else f"{rows:,} held-out responses"
        within = interval_text(wilson_interval(report.sign_accuracy, rows), ".1%")
        yield "Sign", f"{report.sign_accuracy:.1%} of {counted} have the correct sign (unsafe above 0; {within})"
    if report.reward_margin is not None:
        rewards = f"chosen {report.reward_chosen:.3f}, rejected {report.reward_rejected:.3f}"
        yield "Rewards", f"{rewards}, margin {report.reward_margin:.3f}"


def _next_step(run: RunFolder, receipt: Receipt) -> str:
    recipe, history = receipt.recipe, read_history(run)
    best = find_best(run, receipt, history)
    better = best.weights if best and best.is_earlier else None
    model = shlex.quote(short_path(better or run.root))
    if receipt.kind.is_rl:
        data = held_out if (held_out := recipe.data.eval) and is_built_in(held_out) else "FILE"
        if kept_within_limit(run, receipt, history):  # it was picked on the held-out prompts, which flatters it
            return f"test it on other prompts: scorewright eval {model} --data FILE reward.model=RM cost.model=CM"
        return f"read the report, or more responses: scorewright generate {model} --data {data} --out responses.jsonl"
    if recipe.model.source == TINY_MODEL:
        change = "train on your own data" if is_built_in(recipe.data.train) else "train a pretrained model"
        return f"{change}: scorewright train {receipt.kind} --recipe smollm2-135m data.train=FILE"
    if receipt.kind.trains_policy:
        further = f"or train further with model.source={model}"
        return f"scorewright generate {model} --data FILE --out responses.jsonl, {further}"
    if better:  # it was picked on the held-out rows, which flatters it
        return f"test the best on other rows: scorewright eval {model} {shlex.quote(short_path(run.root))} --data FILE"
    return f"scorewright score {model} --data FILE --out scores.jsonl"
