"""Runs one stage of the trainer in a runtime, until it ends or must be ended."""

import shutil
import time
from dataclasses import dataclass

from core.base.errors import Stopped
from core.protocol.job import Job
from harness.console.reporter import EventReporter
from harness.host.signals import Interruptions
from harness.launch.failures import first_cause, has_real_failure, oom_kills
from harness.launch.nodes import Peers
from harness.runtimes.base import Launch, Runtime

POLL_SECONDS = 0.2
SECONDS_TO_FALL = 5
"""How long the other ranks get to end by themselves once one has failed. Under NCCL they would not."""


@dataclass(frozen=True)
class Launcher:
    runtime: Runtime
    peers: Peers
    interruptions: Interruptions
    reporter: EventReporter

    def run(self, job: Job, launch: Launch) -> None:
        run = launch.run
        for folder in (run.failures, run.observations):
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
        job.write(run.job)
        oom_kills_before = oom_kills()
        with self.interruptions.deferred():
            exit_code = self._follow(launch)
        if exit_code == 0 and launch.stage in ("train", "score"):
            if run.stop_confirmation.exists():
                raise Stopped("the run was stopped.")
        elif exit_code is None or self.interruptions.at_once:
            raise self.interruptions.as_error()
        elif exit_code:
            if self.interruptions.gently and not has_real_failure(run):
                raise Stopped("the run was stopped while it was starting.")
            raise self.peers.blame(first_cause(run, exit_code, oom_kills() - oom_kills_before))

    def _follow(self, launch: Launch) -> int | None:
        """The exit code, or None if the user would not wait for one."""
        stops_itself = launch.stage in ("train", "score")
        is_stopping = False
        failed_at = None
        with self.runtime.start(launch) as wait:
            if stops_itself:
                self.reporter.event("launched")
            while (exit_code := wait(POLL_SECONDS)) is None:
                self.peers.check()
                if self.interruptions.at_once or (self.interruptions.gently and not stops_itself):
                    return None
                if self.interruptions.gently and not is_stopping:
                    is_stopping = True
                    launch.run.stop_request.touch()
                    self.reporter.note("Stopping. Ctrl-C again stops at once.")
                if has_real_failure(launch.run):
                    failed_at = failed_at or time.monotonic()
                    if time.monotonic() - failed_at > SECONDS_TO_FALL:
                        return 1
        return exit_code
