"""What `train` and `resume` do once they have a request: check, claim, watch, and say how it ended."""

import shlex
from typing import Any

from core.base.errors import Interrupted, Stopped
from core.protocol.run_folder import RunFolder
from harness.cli.summary import print_summary, shown
from harness.console.terminal import PlainReporter, echo, echo_json
from harness.host.folder_handle import present_place
from harness.launch.request import Request
from harness.provenance.run_state import describe_stop, state_of
from harness.training.client import start_and_watch
from harness.training.preflight import check_extras, preflight
from harness.training.run_lock import claim


def launch_and_follow(request: Request, run: RunFolder, detach: bool, as_json: bool, document: dict[str, Any]) -> None:
    preflight(request)
    check_extras(request, run)
    claimed = claim(run, request, PlainReporter())
    outcome = start_and_watch(request, claimed, detach)
    if (now := present_place(claimed.held)) != run:
        echo(f"The run folder was moved, and is now {shown(now.root)}.", stderr=True)
        run = now
    document.update(run=str(run.root), status=outcome.status)
    is_unwanted = outcome.status == "refused" or outcome.by_ctrl_c
    if outcome.error and is_unwanted and not outcome.launched and not request.resumes and request.cluster.nodes == 1:
        claimed.withdraw()
        document.update(run=None)
        raise Interrupted("interrupted before training began.") if outcome.by_ctrl_c else outcome.error

    resume = f"scorewright resume {shlex.quote(shown(run.root))}"
    if isinstance(outcome.error, Stopped | Interrupted):
        echo(f"{describe_stop(run)} To go on: {resume}", stderr=as_json)
    elif outcome.error:
        if outcome.status != "refused":
            checkpoint = state_of(run).checkpoint
            outcome.error.hint += f"\nThe receipt is {shown(run.receipt)}."
            outcome.error.hint += f" To go on from step {checkpoint:,}: {resume}" if checkpoint else ""
        raise outcome.error
    elif outcome.status == "finished":
        print_summary(request, run, stderr=as_json)
    else:
        echo(f"{shown(run.root)} is {outcome.status}. `scorewright runs` shows how it is doing.", stderr=as_json)
    if outcome.error:
        if as_json:
            echo_json(document)
        raise SystemExit(Interrupted.exit_code if outcome.by_ctrl_c else outcome.error.exit_code)
