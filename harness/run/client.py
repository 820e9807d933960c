"""Starts a run's supervisor, and follows it from the terminal."""

import json
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import IO, Literal

from core.base.errors import RunFailed, ScorewrightError
from core.protocol.events import Ended, Event, EventReader, Launched, Status, Waiting
from core.stored.run_folder import RunFolder
from harness.host.folders import current_location
from harness.host.paths import IS_INSTALLED, PACKAGES
from harness.launch.request import Request
from harness.provenance.runs import describe_stop, has_live_trainer
from harness.report.progress import open_displays
from harness.report.reporter import Reporter
from harness.run.preflight import check_signing_and_wandb, preflight
from harness.run.run_lock import Claim, claim

POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Outcome:
    status: Status | Literal["waiting"]
    launched: bool
    error: ScorewrightError | None = None
    by_ctrl_c: bool = False


class SupervisedRun:
    """A run's supervisor, as the process that started it sees it."""

    def __init__(self, request: Request, claim: Claim) -> None:
        self._run = run = claim.held
        try:
            request.write(run.request)
            run.events.touch()
        except OSError:
            if not request.resumes and request.cluster.nodes == 1:
                claim.withdraw()
            raise
        self._events = run.events.open("rb")  # opened first: the supervisor deletes the file when it ends
        self._reader = EventReader(self._events)
        self._process = start_detached(claim.log, claim.run.root, run.node, run.attempt)
        self._last_words: bytes | None = None
        self._is_listening = False
        self.signals: list[int] = []
        """Those that are yet to be passed on."""
        self.outcome: Outcome | None = None

    def poll(self) -> Iterator[Event]:
        """Passes signals on, and yields the new events. Once the run has ended, it sets `outcome`.

        If the supervisor dies, its trainer stops by itself. Events continue until it has stopped or a signal arrives.
        """
        if self._last_words is None:
            self._last_words = last_words(self._process)
        is_gone = self._last_words is not None and (bool(self.signals) or not has_live_trainer(self._run))
        for event in self._reader.new_events():
            self._is_listening = True  # the supervisor writes no event before its signal handlers are installed
            yield event
        if self._last_words:
            ended = Ended.model_validate(json.loads(self._last_words))
            self.outcome = Outcome(ended.status, ended.launched, ended.error.as_error() if ended.error else None)
        elif is_gone:
            self.outcome = self._death()
        if self.outcome:
            self._events.close()
        elif self.signals and self._is_listening:
            self._process.send_signal(self.signals.pop(0))

    def _death(self) -> Outcome:
        run = self._run
        problem = f"the run's supervisor died, with exit code {self._process.returncode}."
        state = "Its trainer is still stopping." if has_live_trainer(run) else describe_stop(run)
        return Outcome("died", True, RunFailed(problem, f"{state} The full log is {current_location(run).log}."))


def start_and_watch(
    request: Request, claim: Claim, detach: bool, on_event: Callable[[Event], None] = lambda event: None
) -> Outcome:
    """Starts the supervisor, and shows its events until the run ends.

    With `detach`, returns once the run is training or queued for GPUs, so that any refusal has been shown.
    """
    signals = Signals()
    with open_displays() as add_display:
        display, run = add_display(""), SupervisedRun(request, claim)
        while True:
            if number := signals.take():
                run.signals.append(number)
            for event in run.poll():
                if detach and isinstance(event, Launched | Waiting) and not signals.ctrl_c:
                    return Outcome("running", True) if isinstance(event, Launched) else Outcome("waiting", False)
                on_event(event)
                display.show(event)
            if run.outcome:
                return replace(run.outcome, by_ctrl_c=signals.ctrl_c > 0 and run.outcome.status != "died")
            time.sleep(POLL_SECONDS)


class Signals:
    """SIGTERM and the first Ctrl-C ask for a checkpoint and a stop. A second Ctrl-C stops at once."""

    def __init__(self) -> None:
        self.ctrl_c = 0
        self._to_pass_on: list[int] = []
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._receive)

    def take(self) -> int | None:
        """Returns the next signal to pass on, if there is one."""
        return self._to_pass_on.pop(0) if self._to_pass_on else None

    def _receive(self, number: int, frame: object) -> None:
        self.ctrl_c += number == signal.SIGINT
        self._to_pass_on.append(number if self.ctrl_c > 1 else signal.SIGTERM)


def start_detached(locked_log: IO[bytes], *arguments: object) -> "subprocess.Popen[bytes]":
    """Starts a supervisor, which takes over the log and its lock."""
    environment = dict(os.environ)
    if not IS_INSTALLED:
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(PACKAGES), os.environ.get("PYTHONPATH")]))
    with locked_log as log:
        # Its own session, so that it outlives the terminal. -P keeps a user's trainer.py off sys.path.
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "harness.supervisor", *map(str, arguments)],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
            start_new_session=True,
        )


def last_words(supervisor: "subprocess.Popen[bytes]") -> bytes | None:
    """Returns what a supervisor printed as it ended, which is nothing if it died, or None while it runs.

    This comes through a pipe, since a full disk loses events.
    """
    assert supervisor.stdout is not None
    if not select.select([supervisor.stdout], [], [], 0)[0]:
        return None
    return supervisor.communicate()[0]


# What `train` and `resume` do with a request: check it, claim the run folder, and follow the supervisor.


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
