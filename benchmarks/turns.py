"""Lets several runs take short turns, so that a host whose speed drifts slows them all alike."""

import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.measuring import Figures, OnStart

TURN_SECONDS = 0.25
"""The fastest run's. A shared host's speed changes from second to second, and each turn starts with cold caches."""
POLL_SECONDS = 0.025


@dataclass(frozen=True)
class Run:
    start: Callable[[OnStart | None], Figures]
    """Starts a process, reports its id, and returns its figures once it has ended."""
    progress: Path
    """The process adds a line to it after each update."""


def take_turns(runs: Sequence[Run], updates: int) -> list[Figures]:
    """Only one run is ever awake, and all work on the same update.

    A slower run gets longer turns, so that all end an update together. A run's `seconds` are replaced by how long it
    was awake for each update. The first includes its start-up.
    """
    with ThreadPoolExecutor(len(runs)) as pool, ExitStack() as cleanup:
        started = []
        for run in runs:
            started.append(own := _Started(run, pool))
            cleanup.callback(own.kill)
            own.take_turn(0, math.inf)
        for update in range(1, updates):
            so_far = {own: TURN_SECONDS + sum(own.seconds[1:]) for own in started}
            turns = {own: TURN_SECONDS * seconds / min(so_far.values()) for own, seconds in so_far.items()}
            while turns:
                turns = {own: seconds for own, seconds in turns.items() if not own.take_turn(update, seconds)}
        return [own.finish() for own in started]


class _Started:
    def __init__(self, run: Run, pool: Executor) -> None:
        self.seconds: list[float] = []
        self._progress, self._processes = run.progress, list[psutil.Process]()
        self._ended = pool.submit(run.start, lambda pid: self._processes.append(psutil.Process(pid)))

    def take_turn(self, update: int, seconds: float) -> bool:
        """Returns whether the update, counted from 0, is done."""
        self._signal(psutil.Process.resume)
        woken = time.perf_counter()
        while not (self._ended.done() or self._updates_done() > update or time.perf_counter() - woken > seconds):
            time.sleep(POLL_SECONDS)
        if not update:
            self._find_children()
        self._signal(psutil.Process.suspend)
        self.seconds[update:] = [sum(self.seconds[update:]) + time.perf_counter() - woken]
        if self._ended.done() and self._updates_done() <= update:
            self._ended.result()  # raises the run's own error
            raise SystemExit(f"A run ended after only {self._updates_done()} updates.")
        return self._updates_done() > update

    def finish(self) -> Figures:
        self._signal(psutil.Process.resume)
        return self._ended.result() | {"seconds": self.seconds}

    def kill(self) -> None:
        self._find_children()
        self._signal(psutil.Process.kill)

    def _find_children(self) -> None:
        with suppress(psutil.NoSuchProcess):
            self._processes += [child for root in self._processes[:1] for child in root.children(recursive=True)]

    def _signal(self, send: Callable[[psutil.Process], None]) -> None:
        for process in self._processes:
            with suppress(psutil.NoSuchProcess):
                send(process)

    def _updates_done(self) -> int:
        return self._progress.read_bytes().count(b"\n") if self._progress.exists() else 0
