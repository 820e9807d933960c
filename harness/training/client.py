"""Starts a run's supervisor, and follows it from the terminal."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO, Any

from core.base.errors import NoResources, RunFailed, ScorewrightError, error_with_code
from core.protocol.run_folder import RunFolder
from harness.console.progress import Display, open_display
from harness.estimates.fit import free_disk
from harness.host.folder_handle import present_place
from harness.host.paths import IS_INSTALLED, PACKAGES
from harness.launch.request import Request
from harness.provenance.run_state import describe_stop, has_live_trainer
from harness.training.run_lock import Claim

FULL_DISK_BYTES = 1 << 20


@dataclass(frozen=True)
class Outcome:
    status: str
    launched: bool
    error: ScorewrightError | None = None
    by_ctrl_c: bool = False


def start_and_watch(
    request: Request, claim: Claim, detach: bool, on_event: Callable[[dict[str, Any]], None] = lambda event: None
) -> Outcome:
    """With `detach`, returns once the run trains or queues, so that any refusal has been shown."""
    run = claim.held
    request.write(run.request)
    run.events.touch()
    signals = Signals()
    # Opened first: the supervisor deletes the file when it ends.
    with run.events.open("rb") as events, open_display() as display:
        supervisor = _start_supervisor(claim)
        for event in _follow(events, supervisor, signals, run):
            if event["event"] == "end":
                supervisor.wait()
                error = event["error"] and error_with_code(**event["error"])
                return Outcome(event["status"], event["launched"], error, signals.ctrl_c > 0)
            if detach and event["event"] in ("launched", "waiting") and not signals.ctrl_c:
                return Outcome("running", True) if event["event"] == "launched" else Outcome("waiting", False)
            on_event(event)
            _show(display, event)
    if free_disk(run.root) < FULL_DISK_BYTES:
        return Outcome("failed", True, NoResources("the disk is full.", "Free some space."))
    problem = f"the run's supervisor died, with exit code {supervisor.returncode}."
    state = "Its trainer is still stopping." if has_live_trainer(run) else describe_stop(run)
    return Outcome("died", True, RunFailed(problem, f"{state} The full log is {present_place(run).log}."))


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
        # Its own session, so that it outlives the terminal. -P keeps the user's trainer.py off its path.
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
) -> Iterator[dict[str, Any]]:
    """A trainer that has lost its supervisor stops by itself, and is followed until it has, or until a signal."""
    unfinished = b""
    is_listening = False
    while True:
        has_ended = supervisor.poll() is not None and (bool(signals.to_pass_on) or not has_live_trainer(run))
        *lines, unfinished = (unfinished + events.read()).split(b"\n")
        for line in lines:
            is_listening = True  # it writes nothing before its signal handlers are in place
            try:
                yield json.loads(line)
            except ValueError:
                continue  # cut short by a full disk
        if has_ended:
            return
        if signals.to_pass_on and is_listening:
            supervisor.send_signal(signals.to_pass_on.pop(0))
        time.sleep(0.05)


def _show(display: Display, event: dict[str, Any]) -> None:
    match event["event"]:
        case "stage":
            display.stage(event["text"])
        case "note":
            display.note(event["text"])
        case "step":
            display.step(event["step"], event["steps"], event["loss"], event["seconds"])
        case "evaluation":
            when = f"after {event['step']:,} updates" if event["step"] else "before training"
            if "perplexity" in event:
                display.note(f"Held-out loss {when}: {event['loss']:.4f}, perplexity {event['perplexity']:.2f}")
            elif "accuracy" in event:
                sign = f", sign accuracy {event['sign_accuracy']:.1%}" if "sign_accuracy" in event else ""
                display.note(f"Accuracy {when}: {event['accuracy']:.1%}{sign}")
