"""What `train` and `resume` do with a request: check it, claim the run folder, and follow the supervisor."""

from core.protocol.run_folder import RunFolder
from harness.console.reporter import Reporter
from harness.host.folder_handle import present_place
from harness.launch.request import Request
from harness.training.client import Outcome, start_and_watch
from harness.training.preflight import check_extras, preflight
from harness.training.run_lock import claim


def start_run(request: Request, run: RunFolder, detach: bool, reporter: Reporter) -> tuple[Outcome, RunFolder | None]:
    """Also returns where the run folder is now. That is None if a new run never began, and its folder was removed."""
    preflight(request)
    check_extras(request, run)
    claimed = claim(run, request, reporter)
    outcome = start_and_watch(request, claimed, detach)
    is_unwanted = outcome.status == "refused" or outcome.by_ctrl_c
    if outcome.error and is_unwanted and not outcome.launched and not request.resumes and request.cluster.nodes == 1:
        claimed.withdraw()
        return outcome, None
    return outcome, present_place(claimed.held)
