"""What `train`, `resume` and `replay` do with a request: check it, claim the run folder, and follow the supervisor."""

import json
from collections.abc import Callable
from dataclasses import replace

from core.base.errors import RunFailed
from core.protocol.events import EVENT, Ended, Event, Launched, Waiting
from core.stored.run_folder import RunFolder
from harness.host.folders import current_location
from harness.launch.detached import Claim, Detached, RunOutcome, UserSignals, has_live_trainer
from harness.launch.request import Request
from harness.provenance.runs import describe_stop
from harness.report.progress import open_displays
from harness.report.reporter import Reporter
from harness.run.preflight import check_signing_and_wandb, preflight
from harness.run.run_lock import claim_run


def start_run(
    request: Request, run: RunFolder, detach: bool, reporter: Reporter
) -> tuple[RunOutcome, RunFolder | None]:
    """Starts and follows a run, and returns its outcome and the run folder's current location.

    The folder is None if it was removed because a new run was refused or cancelled before its launch.
    """
    preflight(request)
    check_signing_and_wandb(request, run)
    claim = claim_run(run, request, reporter)
    outcome = start_and_watch(claim, detach)
    is_unwanted = outcome.status == "refused" or outcome.by_ctrl_c
    if outcome.error and is_unwanted and not outcome.launched and not request.resumes and request.cluster.nodes == 1:
        claim.withdraw()
        return outcome, None
    return outcome, current_location(claim.held)


def start_and_watch(
    claim: Claim[RunFolder], detach: bool, on_event: Callable[[Event], None] = lambda event: None
) -> RunOutcome:
    """Starts the supervisor, and shows its events until the run ends.

    With `detach`, returns once the run is training or queued for GPUs, so that any refusal has been shown.
    """
    user = UserSignals()
    with open_displays() as add_display:
        display, supervisor = add_display(""), Detached(claim, EVENT)
        for event in supervisor.follow(user):
            if detach and isinstance(event, Launched | Waiting) and not user.ctrl_c:
                return RunOutcome("running", True) if isinstance(event, Launched) else RunOutcome("waiting", False)
            on_event(event)
            display.show(event)
    outcome = outcome_of(supervisor, claim.held)
    return replace(outcome, by_ctrl_c=user.ctrl_c > 0 and outcome.status != "died")


def outcome_of(supervisor: Detached[Event], run: RunFolder) -> RunOutcome:
    """Returns the outcome of a run whose supervisor has ended."""
    if supervisor.last_words:
        ended = Ended.model_validate(json.loads(supervisor.last_words))
        return RunOutcome(ended.status, ended.launched, ended.error.as_error() if ended.error else None)
    problem = f"the run's supervisor died, with exit code {supervisor.process.returncode}."
    state = "Its trainer is still stopping." if has_live_trainer(run) else describe_stop(run)
    return RunOutcome(
        "died", True, RunFailed(problem, f"{state} The full log is {current_location(run).log}.", cause="run_died")
    )
