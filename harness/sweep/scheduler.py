"""The detached process that starts a sweep's runs: side by side while GPUs are idle, and otherwise in turn.

Reference: commands > train > Sweeps in progress

A sweep has a detached supervisor of its own. It starts the next run whenever enough GPUs are idle and the host's memory
and disk are estimated to hold one more, and otherwise when a run ends. Limit it with `--parallel` or
`CUDA_VISIBLE_DEVICES`. Runs on the CPU or on `--gpu-ids` go in turn. So do those of `--seeds` alone, unless you give
`--parallel`, or `--detach`, which starts them all before it returns.

One run prepares at a time, so the data is read and tokenized once. A later run is refused if a local input has changed
since an earlier one read it, and takes the same hub revisions of the base model and the data. It waits for GPUs as if
given `--wait`.

- If a run fails, or a later one is refused, the sweep goes on with the others, and exits with that run's code.
- If the first run is refused, it ends, and leaves no folder.
- After `stop SWEEP`, Ctrl-C or SIGTERM, its live runs save a checkpoint and stop, and no other starts.
- After `stop` of one run, it goes on with the others. With `--seeds` alone, no other starts.
- If a run's supervisor is killed, no other run starts.
"""

import shutil
import signal
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass

from core.base.documents import append_line
from core.base.errors import BadInput, ScorewrightError, explain
from core.protocol.events import EVENT, Ended, ErrorRecord, Estimated, Event, Launched, Listening, Waiting
from core.recipe.sources import is_local, sources_of, value_of
from core.stored.run_folder import RunFolder
from harness.host.machine import free_disk, host_memory, size_on_disk
from harness.inputs.input import MODEL_KEY, input_keys
from harness.launch.detached import Claim, Detached, RunOutcome
from harness.launch.gpus import choose, survey
from harness.launch.request import Request
from harness.provenance.runs import live_status
from harness.receipts.statement import Receipt
from harness.receipts.sweep import SweepFolder, SweepPlan
from harness.report.progress import Display
from harness.report.reporter import EventReporter
from harness.report.text import render_text
from harness.run.client import outcome_of
from harness.run.resolution import resolve_revisions
from harness.run.run_lock import claim_run
from harness.sweep.messages import Queue, QueuedRun, RunEvent, sweep_summary

POLL_SECONDS = 0.1
SECONDS_BETWEEN_SURVEYS = 2.0


def hold_to_earlier_inputs(request: Request, sweep: SweepFolder) -> None:
    """Gives the request the hashes and hub revisions that runs with the same sources have recorded.

    A file may be edited during days of training.
    """
    plan, own = SweepPlan.read(sweep.plan), sources_of(request.recipe)
    keys = [key for key in input_keys(request.recipe) if key != MODEL_KEY or "model.base" not in plan.varied]
    varied = tuple(f"{key}." for key in plan.varied)  # a key, or one that holds others, such as data.mix
    for planned, run in zip(plan.runs, sweep.runs(), strict=True):
        with suppress(BadInput):  # it has not begun
            receipt, theirs = Receipt.read(run.receipt), sources_of(planned.recipe)
            shared = [key for key in keys if own[key.name] and own[key.name] == theirs.get(key.name)]
            for key in shared:
                if is_local(own[key.name] or ""):
                    request.same_inputs = key.among(receipt.input_hashes) | request.same_inputs
            revisions = filter(None, (key.own_revision_key for key in shared))
            fixed = (key for key in revisions if not f"{key}.".startswith(varied))
            unset = {key: value_of(receipt.recipe, key) for key in fixed if not value_of(request.recipe, key)}
            resolve_revisions(request, unset)


@dataclass
class LiveRun:
    queued: QueuedRun
    claim: Claim[RunFolder]
    supervisor: Detached[Event]
    display: Display
    has_launched: bool = False
    is_waiting: bool = False
    needs: Estimated | None = None


class Scheduler:
    def __init__(self, sweep: SweepFolder) -> None:
        self._sweep, self._queue = sweep, Queue.read(sweep.queue)
        self._reporter = EventReporter(sweep.events)
        self._waiting = deque(self._queue.runs)
        self._live: list[LiveRun] = []
        self._signals: list[int] = []
        self._has_launched = self._is_stopping = False
        self._surveyed = 0.0
        self._endings: dict[str, Ended] = {}

    def run(self) -> dict[str, Ended]:
        """Returns how each run that was started has ended."""
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda received, _: self._signals.append(received))
        self._emit("", Listening())
        while self._live or self._waiting:
            self._pass_on_stops()
            if self._waiting and self._has_room_for(self._waiting[0]):
                self._start(self._waiting.popleft())
            for run in list(self._live):
                self._follow(run)
            time.sleep(POLL_SECONDS)
        with suppress(OSError, ScorewrightError):  # the sweep's outcome does not depend on its log
            self._reporter.log("\n" + render_text(sweep_summary(SweepFolder(self._sweep.root.resolve()))))
        shutil.rmtree(self._sweep.work, ignore_errors=True)
        return self._endings

    def _pass_on_stops(self) -> None:
        if self._sweep.stop_request.exists() and not self._is_stopping:
            self._signals.append(signal.SIGTERM)
        while self._signals:
            number, self._is_stopping = self._signals.pop(0), True
            self._waiting.clear()
            for run in self._live:
                run.supervisor.signals.append(number)

    def _has_room_for(self, queued: QueuedRun) -> bool:
        """One run prepares at a time, so the next finds its data in the cache, and sees which GPUs are left."""
        if not self._live:
            return True
        if self._queue.starts_all:
            return all(each.has_launched or each.is_waiting for each in self._live)
        if len(self._live) == self._queue.parallel or not all(each.has_launched for each in self._live):
            return False
        if not queued.request.recipe.compute.gpus or time.monotonic() - self._surveyed < SECONDS_BETWEEN_SURVEYS:
            return False
        self._surveyed = time.monotonic()
        with suppress(ScorewrightError):
            return bool(choose(queued.request.gpu_requirements, survey())) and self._host_has_room()
        return False

    def _host_has_room(self) -> bool:
        """Each run checks only its own needs. The next is taken to need as much as the largest live one."""
        needs = [(run.needs, size_on_disk(run.claim.held.root)) for run in self._live if run.needs]
        memory, disk = [each.host_bytes for each, _ in needs], [each.disk_bytes for each, _ in needs]
        unwritten = sum(max(0, each.disk_bytes - written) for each, written in needs)
        has_memory = sum(memory) + max(memory, default=0) <= host_memory()
        return has_memory and unwritten + max(disk, default=0) <= free_disk(self._sweep.root)

    def _start(self, queued: QueuedRun) -> None:
        run, request = RunFolder(self._sweep.root.resolve() / queued.name, attempt=queued.attempt), queued.request
        # Once the sweep has begun, a GPU that someone takes between two runs must not cost it the rest.
        request.placement.wait |= self._has_launched
        try:
            if not request.resumes:
                _clear_false_start(run)
                hold_to_earlier_inputs(request, SweepFolder(self._sweep.root.resolve()))
            claim = claim_run(run, request, self._reporter)
            display = Display(f"{queued.name}: ", self._reporter.log)
            self._live.append(LiveRun(queued, claim, Detached(claim, EVENT), display))
        except (OSError, ScorewrightError) as error:
            self._end(queued, RunOutcome("refused", False, explain(error)))

    def _follow(self, run: LiveRun) -> None:
        for event in run.supervisor.poll():
            if isinstance(event, Launched):
                run.has_launched = self._has_launched = True
            run.is_waiting |= isinstance(event, Waiting)
            run.needs = event if isinstance(event, Estimated) else run.needs
            run.display.show(event)
            self._emit(run.queued.name, event)
        if run.supervisor.has_ended:
            outcome = outcome_of(run.supervisor, run.claim.held)
            self._live.remove(run)
            if outcome.error and outcome.status != "failed" and not outcome.launched and not run.queued.request.resumes:
                run.claim.withdraw()  # it is still in the plan, so `resume` starts it again
            self._end(run.queued, outcome)

    def _end(self, queued: QueuedRun, outcome: RunOutcome) -> None:
        assert outcome.status != "waiting"
        error, is_stop = outcome.error, outcome.status in ("stopped", "interrupted")
        said = f"error: {error.problem}\n{error.hint}".rstrip() if error and not is_stop else outcome.status
        self._reporter.log(f"{queued.name}: {said}")
        record = ErrorRecord.of(error) if error else None
        self._endings[queued.name] = Ended(status=outcome.status, launched=outcome.launched, error=record)
        self._emit(queued.name, self._endings[queued.name])
        # A diverged run says nothing about the others. A killed supervisor, or a first run that cannot start, does.
        is_hopeless = outcome.status == "died" or (error and self._queue.is_new and not self._has_launched)
        if is_hopeless or (is_stop and self._queue.stops_together):
            self._waiting.clear()

    def _emit(self, name: str, event: Event) -> None:
        with suppress(OSError):  # on a full disk, the runs must still be followed
            append_line(self._sweep.events, RunEvent(run=name, event=event).model_dump())


def _clear_false_start(run: RunFolder) -> None:
    """Removes what a run left if it was killed before it had a receipt."""
    if run.log.exists() and not run.receipt.exists() and not run.metrics.exists() and not live_status(run):
        shutil.rmtree(run.work.parent, ignore_errors=True)
        for path in (run.log, run.recipe, run.local):
            path.unlink(missing_ok=True)
