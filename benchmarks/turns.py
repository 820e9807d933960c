"""Lets several runs take turns update by update, so that a host whose speed drifts slows them all alike."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.measuring import Figures, OnStart

POLL_SECONDS = 0.01


@dataclass(frozen=True)
class Run:
    start: Callable[[OnStart | None], Figures]
    """Starts a process, reports its id, and returns its figures once it has ended."""
    progress: Path
    """The process adds a line to it after each update."""


def take_turns(runs: Sequence[Run], updates: int) -> list[Figures]:
    """Only one run is ever awake. A run's `seconds` are replaced by how long it was awake for each update."""
    with ThreadPoolExecutor(len(runs)) as pool, ExitStack() as cleanup:
        started = []
        for run in runs:
            started.append(own := _Started(run, pool))
            cleanup.callback(own.signal, psutil.Process.kill)
            own.do_one_update()
        for update in range(1, updates):
            for own in started[:: -1 if update % 2 else 1]:
                own.do_one_update()
        return [own.finish() for own in started]


class _Started:
    def __init__(self, run: Run, pool: Executor) -> None:
        self._progress, self._seconds, self._roots = run.progress, list[float](), list[psutil.Process]()
        self._ended = pool.submit(run.start, lambda pid: self._roots.append(psutil.Process(pid)))

    def do_one_update(self) -> None:
        self.signal(psutil.Process.resume)
        woken = time.perf_counter()
        while not self._ended.done() and self._updates_done() <= len(self._seconds):
            time.sleep(POLL_SECONDS)
        self.signal(psutil.Process.suspend)
        self._seconds.append(time.perf_counter() - woken)
        if self._updates_done() < len(self._seconds):
            self._ended.result()  # raises the run's own error
            raise SystemExit(f"A run ended after only {self._updates_done()} updates.")

    def finish(self) -> Figures:
        self.signal(psutil.Process.resume)
        return self._ended.result() | {"seconds": self._seconds}

    def signal(self, send: Callable[[psutil.Process], None]) -> None:
        for root in self._roots:
            with suppress(psutil.NoSuchProcess):
                for process in (root, *root.children(recursive=True)):
                    with suppress(psutil.NoSuchProcess):
                        send(process)

    def _updates_done(self) -> int:
        return self._progress.read_bytes().count(b"\n") if self._progress.exists() else 0
