"""Starts a run or a sweep for `train` or `resume`, reports how it ended, and sets the exit code."""

import shlex
from pathlib import Path
from typing import Any

from core.base.errors import Interrupted, NoResources, Stopped
from core.stored.run_folder import RunFolder
from harness.launch.request import Request
from harness.provenance.runs import describe_stop, state_of
from harness.receipts.sweep import SweepFolder, SweepPlan
from harness.report.terminal import PlainReporter, echo, echo_json, echo_table, plural, short_path
from harness.run.client import start_run
from harness.run.summary import summary_of
from harness.sweep.client import start_sweep
from harness.sweep.messages import Queue, summary_lines


def run_and_report(request: Request, run: RunFolder, detach: bool, as_json: bool, document: dict[str, Any]) -> None:
    outcome, current = start_run(request, run, detach, PlainReporter())
    document.update(run=current and str(current.root), status=outcome.status)
    if current is None:
        assert outcome.error is not None
        raise Interrupted("interrupted before training began.") if outcome.by_ctrl_c else outcome.error
    if current != run:
        echo(f"The run folder was moved, and is now {short_path(current.root)}.", stderr=True)
        run = current

    resume = f"scorewright resume {shlex.quote(short_path(run.root))}"
    if isinstance(outcome.error, Stopped | Interrupted):
        echo(f"{describe_stop(run)} To resume: {resume}", stderr=as_json)
    elif outcome.error:
        if outcome.status != "refused":
            checkpoint = state_of(run).checkpoint
            outcome.error.hint += f"\nThe receipt is {short_path(run.receipt)}."
            if checkpoint:
                outcome.error.hint += f" To resume from step {checkpoint:,}: {resume}"
            elif isinstance(outcome.error, NoResources):
                outcome.error.hint += f" To resume: {resume}"
        raise outcome.error
    elif outcome.status == "finished":
        echo("", stderr=True)
        echo_table(summary_of(run), as_json)
    else:
        echo(f"{short_path(run.root)} is {outcome.status}. {how_to_follow(run.root)}", stderr=as_json)
    if outcome.error:
        if as_json:
            echo_json(document)
        raise SystemExit(Interrupted.exit_code if outcome.by_ctrl_c else outcome.error.exit_code)


def sweep_and_report(
    sweep: SweepFolder, plan: SweepPlan | None, queue: Queue, detach: bool, as_json: bool, document: dict[str, Any]
) -> None:
    outcome = start_sweep(sweep, plan, queue, detach)
    document.update(status=outcome.status)
    if outcome.error and not outcome.launched and not sweep.plan.exists():
        raise Interrupted("interrupted before training began.") if outcome.by_ctrl_c else outcome.error
    document.update(run=str(sweep.root))
    if outcome.status in ("running", "waiting"):
        what = f"{short_path(sweep.root)} is {outcome.status}, with {plural(len(queue.runs), 'run')} to finish."
        echo(f"{what} {how_to_follow(sweep.root)}", stderr=as_json)
    elif sweep.plan.exists():
        echo("", stderr=True)
        echo("\n".join(summary_lines(sweep)), as_json)
    else:
        echo("The sweep's folder was moved. Its sweep.log has the summary.", stderr=True)
    if isinstance(outcome.error, Stopped):
        if as_json:
            echo_json(document)
        raise SystemExit(Interrupted.exit_code if outcome.by_ctrl_c else Stopped.exit_code)
    if outcome.error:
        raise outcome.error


def how_to_follow(folder: Path) -> str:
    return f"To follow it: scorewright logs {shlex.quote(short_path(folder))} --follow"
