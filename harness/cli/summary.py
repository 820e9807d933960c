"""Prints the summary of a finished run: its results, its files and a suggested next step."""

import shlex

from core.protocol.evaluation import EvaluationReport
from core.protocol.run_folder import RunFolder
from core.recipe.schema import POLICIES, REINFORCED, TINY_MODEL
from harness.console.terminal import echo, echo_table, short_path
from harness.intervals import wilson_interval
from harness.launch.request import Request
from harness.provenance.input_locations import is_built_in
from harness.training.rl_report import rl_results
from harness.training.set_figures import set_figures


def print_summary(request: Request, run: RunFolder, stderr: bool) -> None:
    rows: list[tuple[str, str]] = []
    is_above_chance = True
    report = EvaluationReport.read(run.evaluation) if run.evaluation.exists() else None
    if report and report.response_tokens is not None:
        rows += rl_results(report, request.recipe.cost.limit)
    elif report and report.perplexity is not None:
        before = f"; {report.history[0].loss:.4f} before training" if report.history[0].step == 0 else ""
        rows.append(("Loss", f"{report.loss:.4f} on {report.rows:,} held-out rows{before}"))
        rows.append(("Perplexity", f"{report.perplexity:.2f}"))
    elif report and report.accuracy is not None:
        low, high = wilson_interval(report.accuracy, min(report.pairs, report.rows or report.pairs))
        is_above_chance = low > 0.5
        interval = f"95% interval {low:.1%} to {high:.1%}"
        rows.append(("Accuracy", f"{report.accuracy:.1%} on {report.pairs:,} held-out pairs ({interval})"))
        if report.sign_accuracy is not None:
            rows.append(("Sign", f"{report.sign_accuracy:.1%} of responses have the correct sign (unsafe above 0)"))
        if report.reward_margin is not None:
            rewards = f"chosen {report.reward_chosen:.3f}, rejected {report.reward_rejected:.3f}"
            rows.append(("Rewards", f"{rewards}, margin {report.reward_margin:.3f}"))
    elif report and report.sign_accuracy is not None:
        low, high = wilson_interval(report.sign_accuracy, report.rows or 1)
        counted = f"{report.sign_accuracy:.1%} of {report.rows:,} held-out responses have the correct sign"
        rows.append(("Sign", f"{counted} (unsafe above 0; 95% interval {low:.1%} to {high:.1%})"))
    else:
        rows.append(
            ("Result", "not measured, as no rows were held out" if report is None else "all held-out pairs are ties")
        )
    rows += set_figures(report.sets if report else None)
    paths = {"Model": run.model, "Adapter": run.adapter, "Report": run.report, "Receipt": run.receipt}
    rows += [(name, short_path(path)) for name, path in paths.items() if path.exists()]
    here = shlex.quote(short_path(run.root))
    if request.kind in REINFORCED:
        data = held_out if (held_out := request.recipe.data.eval) and is_built_in(held_out) else "FILE"
        advice = f"read the report, or more responses: scorewright generate {here} --data {data} --out responses.jsonl"
    elif request.recipe.model.source == TINY_MODEL:
        advice = f"train on your own data: scorewright train {request.kind} --recipe smollm2-135m data.train=FILE"
    elif not is_above_chance:
        advice = "the accuracy is not clearly above chance: try more pairs, more epochs or another optimizer.lr"
    elif request.kind in POLICIES:
        advice = (
            f"scorewright generate {here} --data FILE --out responses.jsonl, or train further with model.source={here}"
        )
    else:
        advice = f"scorewright score {here} --data FILE --out scores.jsonl"
    echo("", stderr=True)
    echo_table([*rows, ("Next", advice)], stderr)
