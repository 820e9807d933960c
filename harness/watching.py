"""Starts a run's supervisor, and follows it from the terminal."""

import fcntl
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

from harness.locations import IS_INSTALLED, PACKAGES
from harness.progress import Display, open_display
from harness.request import Request
from trainer.errors import RunFailed, ScorewrightError, error_with_code
from trainer.run_folder import RunFolder


@dataclass(frozen=True)
class Outcome:
    status: str
    launched: bool
    error: ScorewrightError | None = None


def start_and_watch(request: Request, run: RunFolder, detach: bool) -> Outcome:
    """With `detach`, returns once the run trains or queues, so that any refusal has been shown."""
    request.write(run.request)
    run.events.touch()
    signals: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda received, frame: signals.append(received))
    # Opened first: the supervisor deletes the file when it ends.
    with run.events.open("rb") as events, open_display() as display:
        supervisor = _start_supervisor(run)
        launched = False
        for event in _follow(events, supervisor, signals):
            launched = launched or event["event"] == "launched"
            if event["event"] == "end":
                supervisor.wait()
                return Outcome(event["status"], event["launched"], event["error"] and error_with_code(**event["error"]))
            if detach and event["event"] in ("launched", "waiting"):
                return Outcome("running" if launched else "waiting", launched)
            _show(display, event)
    problem = f"the run's supervisor died, with exit code {supervisor.returncode}. The trainer ends by itself."
    return Outcome("died", True, RunFailed(problem, f"The full log is {run.log}."))


def is_supervised(run: RunFolder) -> bool:
    try:
        with run.supervisor_lock.open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


def _start_supervisor(run: RunFolder) -> "subprocess.Popen[bytes]":
    environment = dict(os.environ)
    if not IS_INSTALLED:
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(PACKAGES), os.environ.get("PYTHONPATH")]))
    with run.supervisor_lock.open("wb") as lock, run.log.open("ab") as log:
        fcntl.flock(lock, fcntl.LOCK_EX)
        # Its own session, so that it outlives the terminal. -P keeps the user's trainer.py off its path.
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "harness.supervisor", run.root, str(run.node)],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[lock.fileno()],
            start_new_session=True,
        )


def _follow(events: IO[bytes], supervisor: "subprocess.Popen[bytes]", signals: list[int]) -> Iterator[dict[str, Any]]:
    unfinished = b""
    is_listening = False
    while True:
        has_ended = supervisor.poll() is not None
        *lines, unfinished = (unfinished + events.read()).split(b"\n")
        for line in lines:
            is_listening = True  # it writes nothing before its signal handlers are in place
            try:
                yield json.loads(line)
            except ValueError:
                continue  # cut short by a full disk
        if has_ended:
            return
        if signals and is_listening:
            supervisor.send_signal(signals.pop(0))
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
            sign = f", sign accuracy {event['sign_accuracy']:.1%}" if "sign_accuracy" in event else ""
            display.note(f"Accuracy {when}: {event['accuracy']:.1%}{sign}")
