"""Starts a run's supervisor, and follows it from the terminal."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO, Literal

from core.base.errors import NoResources, RunFailed, ScorewrightError
from core.protocol.events import Ended, Event, EventReader, Launched, Status, Waiting
from core.protocol.run_folder import RunFolder
from harness.console.progress import open_display
from harness.host.folder_handle import current_location
from harness.host.machine import free_disk
from harness.host.paths import IS_INSTALLED, PACKAGES
from harness.launch.request import Request
from harness.provenance.run_state import describe_stop, has_live_trainer
from harness.training.run_lock import Claim

FULL_DISK_BYTES = 1 << 20


@dataclass(frozen=True)
class Outcome:
    status: Status | Literal["waiting"]
    launched: bool
    error: ScorewrightError | None = None
    by_ctrl_c: bool = False


def start_and_watch(
    request: Request, claim: Claim, detach: bool, on_event: Callable[[Event], None] = lambda event: None
) -> Outcome:
    """Starts the supervisor, and shows its events until the run ends.

    With `detach`, returns once the run is training or queued for GPUs, so that any refusal has been shown.
    """
    run = claim.held
    request.write(run.request)
    run.events.touch()
    signals = Signals()
    # Opened first: the supervisor deletes the file when it ends.
    with run.events.open("rb") as events, open_display() as display:
        supervisor = _start_supervisor(claim)
        for event in _follow(events, supervisor, signals, run):
            if isinstance(event, Ended):
                supervisor.wait()
                error = event.error.as_error() if event.error else None
                return Outcome(event.status, event.launched, error, signals.ctrl_c > 0)
            if detach and isinstance(event, Launched | Waiting) and not signals.ctrl_c:
                return Outcome("running", True) if isinstance(event, Launched) else Outcome("waiting", False)
            on_event(event)
            display.show(event)
    if free_disk(run.root) < FULL_DISK_BYTES:
        return Outcome("failed", True, NoResources("the disk is full.", "Free some space."))
    problem = f"the run's supervisor died, with exit code {supervisor.returncode}."
    state = "Its trainer is still stopping." if has_live_trainer(run) else describe_stop(run)
    return Outcome("died", True, RunFailed(problem, f"{state} The full log is {current_location(run).log}."))


class Signals:
    """SIGTERM and the first Ctrl-C ask for a checkpoint and a stop. A second Ctrl-C stops at once."""

    def __init__(self) -> None:
        self.ctrl_c = 0
        self.to_pass_on: list[int] = []
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._receive)

    def _receive(self, number: int, frame: object) -> None:
        self.ctrl_c += number == signal.SIGINT
        self.to_pass_on.append(number if self.ctrl_c > 1 else signal.SIGTERM)


def _start_supervisor(claim: Claim) -> "subprocess.Popen[bytes]":
    run, environment = claim.run, dict(os.environ)
    if not IS_INSTALLED:
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(PACKAGES), os.environ.get("PYTHONPATH")]))
    with claim.log as log:
        # Its own session, so that it outlives the terminal. -P keeps a user's trainer.py off sys.path.
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "harness.supervisor", run.root, str(run.node), str(run.attempt)],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )


def _follow(
    events: IO[bytes], supervisor: "subprocess.Popen[bytes]", signals: Signals, run: RunFolder
) -> Iterator[Event]:
    """Yields the run's events, and forwards signals to the supervisor.

    If the supervisor dies, its trainer stops by itself. Events continue until it has stopped or a signal arrives.
    """
    reader, is_listening = EventReader(events), False
    while True:
        has_ended = supervisor.poll() is not None and (bool(signals.to_pass_on) or not has_live_trainer(run))
        for event in reader.new_events():
            is_listening = True  # the supervisor writes no event before its signal handlers are installed
            yield event
        if has_ended:
            return
        if signals.to_pass_on and is_listening:
            supervisor.send_signal(signals.to_pass_on.pop(0))
        time.sleep(0.05)
