"""Starts a run for `train` or `resume`, reports how it ended, and sets the exit code."""

import shlex
from typing import Any

from core.base.errors import Interrupted, Stopped
from core.protocol.run_folder import RunFolder
from harness.cli.summary import print_summary
from harness.console.terminal import PlainReporter, echo, echo_json, short_path
from harness.launch.request import Request
from harness.provenance.run_state import describe_stop, state_of
from harness.training.start import start_run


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
            outcome.error.hint += f" To resume from step {checkpoint:,}: {resume}" if checkpoint else ""
        raise outcome.error
    elif outcome.status == "finished":
        print_summary(request, run, stderr=as_json)
    else:
        echo(f"{short_path(run.root)} is {outcome.status}. `scorewright runs` shows how it is doing.", stderr=as_json)
    if outcome.error:
        if as_json:
            echo_json(document)
        raise SystemExit(Interrupted.exit_code if outcome.by_ctrl_c else outcome.error.exit_code)
