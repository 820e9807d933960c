"""What `train` and `resume` do with a request: check it, claim the run folder, and follow the supervisor."""

from core.protocol.run_folder import RunFolder
from harness.console.reporter import Reporter
from harness.host.folder_handle import current_location
from harness.launch.request import Request
from harness.training.client import Outcome, start_and_watch
from harness.training.preflight import check_signing_and_wandb, preflight
from harness.training.run_lock import claim


def start_run(request: Request, run: RunFolder, detach: bool, reporter: Reporter) -> tuple[Outcome, RunFolder | None]:
    """Starts and follows a run, and returns its outcome and the run folder's current location.

    The folder is None if it was removed because a new run was refused or cancelled before its launch.
    """
    preflight(request)
    check_signing_and_wandb(request, run)
    claimed = claim(run, request, reporter)
    outcome = start_and_watch(request, claimed, detach)
    is_unwanted = outcome.status == "refused" or outcome.by_ctrl_c
    if outcome.error and is_unwanted and not outcome.launched and not request.resumes and request.cluster.nodes == 1:
        claimed.withdraw()
        return outcome, None
    return outcome, current_location(claimed.held)
