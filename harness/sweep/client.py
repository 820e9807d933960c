"""Starts a sweep's supervisor, and follows it from the terminal."""

import json
import shutil
import time
from contextlib import suppress
from dataclasses import replace
from typing import IO

from core.base.errors import BadInput, RunFailed, ScorewrightError, Stopped
from core.protocol.events import Ended, Launched, LineReader, Waiting
from core.stored.run_folder import RunFolder
from harness.receipts.sweep import SweepFolder, SweepPlan
from harness.report.progress import Display, open_displays
from harness.run.client import POLL_SECONDS, Outcome, Signals, last_words, start_detached
from harness.run.preflight import check_signing_and_wandb, preflight
from harness.run.run_lock import lock_log
from harness.sweep.messages import Queue, RunEvent


def start_sweep(sweep: SweepFolder, plan: SweepPlan | None, queue: Queue, detach: bool) -> Outcome:
    """Checks every run, then starts and follows the sweep. `plan` is given for a new one.

    A new sweep that is refused or cancelled before its first launch leaves no folder.
    """
    _check(sweep, queue)
    made = [folder for folder in (sweep.root, *sweep.root.parents) if not folder.exists()]
    log = _claim(sweep, is_new=plan is not None)
    if plan:
        plan.write(sweep.plan)
    queue.write(sweep.queue)
    sweep.events.touch()
    outcome = _watch(sweep, queue, log, detach)
    if plan and not outcome.launched and (outcome.status == "refused" or outcome.by_ctrl_c):
        for path in (sweep.plan, sweep.log):
            path.unlink(missing_ok=True)
        with suppress(OSError):
            for folder in made:
                folder.rmdir()
    return outcome


def _check(sweep: SweepFolder, queue: Queue) -> None:
    checked = []
    for queued in queue.runs:
        request = queued.request
        if (setting := request.recipe.changed("train", seed=0)) not in checked:
            checked.append(setting)
            preflight(request)
            check_signing_and_wandb(request, RunFolder(sweep.root))


def _claim(sweep: SweepFolder, is_new: bool) -> IO[bytes]:
    try:
        sweep.root.mkdir(parents=True, exist_ok=True)
        log = sweep.log.open("xb" if is_new else "ab")
        lock_log(log, sweep.root)
        shutil.rmtree(sweep.work, ignore_errors=True)
        sweep.work.mkdir()
    except OSError as error:
        raise BadInput(f"{sweep.root} cannot be used: {error.strerror}.", "Name another folder with --out.") from error
    return log


def _watch(sweep: SweepFolder, queue: Queue, log: IO[bytes], detach: bool) -> Outcome:
    signals, is_listening, has_launched = Signals(), False, False
    displays: dict[str, Display] = {}
    under_way: set[str] = set()
    with sweep.events.open("rb") as file, open_displays() as add_display:
        supervisor, reader = start_detached(log, sweep.root), LineReader(file)
        while True:
            words = last_words(supervisor)
            for line in reader.new_lines():
                is_listening = True  # its first event follows its signal handlers
                with suppress(ValueError):  # a full disk can cut a line short
                    sent = RunEvent.model_validate(json.loads(line))
                    name, event = sent.run, sent.event
                    if not name:
                        continue
                    has_launched |= isinstance(event, Launched)
                    under_way |= {name} if isinstance(event, Launched | Waiting) else set()
                    if detach and len(under_way) == (len(queue.runs) if queue.starts_all else 1) and not signals.ctrl_c:
                        return Outcome("running" if has_launched else "waiting", has_launched)
                    display = displays[name] = displays.get(name) or add_display(f"{name}: ")
                    display.show(event)
                    if isinstance(event, Ended):
                        display.note(event.status)
                        display.close()
                        under_way |= {name} if under_way else set()
            if words is not None:
                break
            if is_listening and (number := signals.take()):
                supervisor.send_signal(number)
            time.sleep(POLL_SECONDS)
    if not words:
        problem = f"the sweep's supervisor died, with exit code {supervisor.returncode}."
        return Outcome("died", True, RunFailed(problem, f"Runs that had started go on. The log is {sweep.log}."))
    endings = {name: Ended.model_validate(each) for name, each in json.loads(words).items()}
    has_launched |= any(each.launched for each in endings.values())
    return replace(_outcome(queue, endings, has_launched), by_ctrl_c=signals.ctrl_c > 0)


def _outcome(queue: Queue, endings: dict[str, Ended], has_launched: bool) -> Outcome:
    """The first failure gives the status and the exit code."""
    errors = {name: each.error.as_error() for name, each in endings.items() if each.error}
    stops = [name for name in errors if endings[name].status in ("stopped", "interrupted")]
    failures = {name: error for name, error in errors.items() if name not in stops}
    if not failures:
        if stops or len(endings) < len(queue.runs):
            return Outcome(endings[stops[0]].status if stops else "stopped", has_launched, Stopped("it was stopped."))
        return Outcome("finished", has_launched)
    first = next(iter(failures))
    error: ScorewrightError = type(failures[first])(
        "\n".join(f"{name}: {each.problem}" for name, each in failures.items()),
        "\n".join(dict.fromkeys(each.hint for each in failures.values())),
    )
    return Outcome(endings[first].status, has_launched, error)
