"""Starts a sweep's supervisor, and follows it from the terminal."""

import json
import shutil
from dataclasses import replace

from pydantic import TypeAdapter

from core.base.errors import RunFailed, ScorewrightError, Stopped
from core.protocol.events import Ended, Launched, Waiting
from core.stored.run_folder import RunFolder
from harness.launch.detached import Claim, Detached, RunOutcome, UserSignals, claiming
from harness.receipts.sweep import SweepFolder, SweepPlan
from harness.report.progress import Display, open_displays
from harness.run.preflight import check_signing_and_wandb, preflight
from harness.sweep.messages import Queue, RunEvent


def start_sweep(sweep: SweepFolder, plan: SweepPlan | None, queue: Queue, detach: bool) -> RunOutcome:
    """Checks every run, then starts and follows the sweep. `plan` is given for a new one.

    A new sweep that is refused or cancelled before its first launch leaves no folder.
    """
    _check(sweep, queue)
    with claiming(sweep, plan is not None, lambda held: [held.work, held.plan, held.log]) as claim:
        shutil.rmtree(sweep.work, ignore_errors=True)
        sweep.work.mkdir()
        if plan:
            plan.write(sweep.plan)
        queue.write(sweep.queue)
        sweep.events.touch()
    outcome = _watch(claim, queue, detach)
    if plan and not outcome.launched and (outcome.status == "refused" or outcome.by_ctrl_c):
        claim.withdraw()
    return outcome


def _check(sweep: SweepFolder, queue: Queue) -> None:
    checked = []
    for queued in queue.runs:
        request = queued.request
        if (setting := request.recipe.changed("train", seed=0)) not in checked:
            checked.append(setting)
            preflight(request)
            check_signing_and_wandb(request, RunFolder(sweep.root))


def _watch(claim: Claim[SweepFolder], queue: Queue, detach: bool) -> RunOutcome:
    user, has_launched = UserSignals(), False
    displays: dict[str, Display] = {}
    under_way: set[str] = set()
    with open_displays() as add_display:
        supervisor = Detached(claim, TypeAdapter(RunEvent))
        for sent in supervisor.follow(user):
            name, event = sent.run, sent.event
            if not name:
                continue
            has_launched |= isinstance(event, Launched)
            if isinstance(event, Launched | Waiting):
                under_way.add(name)
            if detach and len(under_way) == (len(queue.runs) if queue.starts_all else 1) and not user.ctrl_c:
                return RunOutcome("running" if has_launched else "waiting", has_launched)
            display = displays[name] = displays.get(name) or add_display(f"{name}: ")
            display.show(event)
            if isinstance(event, Ended):
                display.note(event.status)
                display.close()
                if under_way:
                    under_way.add(name)
    if not supervisor.last_words:
        problem = f"the sweep's supervisor died, with exit code {supervisor.process.returncode}."
        hint = f"Runs that had started go on. The log is {claim.folder.log}."
        return RunOutcome("died", True, RunFailed(problem, hint, cause="sweep_died"))
    endings = {name: Ended.model_validate(each) for name, each in json.loads(supervisor.last_words).items()}
    has_launched |= any(each.launched for each in endings.values())
    return replace(_outcome(queue, endings, has_launched), by_ctrl_c=user.ctrl_c > 0)


def _outcome(queue: Queue, endings: dict[str, Ended], has_launched: bool) -> RunOutcome:
    """The first failure gives the status and the exit code."""
    errors = {name: each.error.as_error() for name, each in endings.items() if each.error}
    stops = [name for name in errors if endings[name].status in ("stopped", "interrupted")]
    failures = {name: error for name, error in errors.items() if name not in stops}
    if not failures:
        if stops or len(endings) < len(queue.runs):
            return RunOutcome(
                endings[stops[0]].status if stops else "stopped",
                has_launched,
                Stopped("it was stopped.", cause="stopped"),
            )
        return RunOutcome("finished", has_launched)
    first = next(iter(failures))
    error: ScorewrightError = type(failures[first])(
        "\n".join(f"{name}: {each.problem}" for name, each in failures.items()),
        "\n".join(dict.fromkeys(each.hint for each in failures.values())),
        cause=failures[first].cause,
    )
    return RunOutcome(endings[first].status, has_launched, error)
