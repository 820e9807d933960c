"""Reserves a set of idle GPUs by locking them, and waits for them if asked to."""

import os
import random
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from core.protocol.events import Waiting
from harness.console.reporter import EventReporter
from harness.gpus.availability import survey
from harness.gpus.locks import try_lock
from harness.gpus.probe import Gpu, probe
from harness.gpus.selection import GpuRequirements, GpusBusy, choose

POLL_SECONDS = 2.0


@dataclass(frozen=True)
class Reservation:
    gpus: list[Gpu]
    driver: str | None = None
    lock_descriptors: tuple[int, ...] = ()

    @property
    def uuids(self) -> list[str]:
        return [gpu.uuid for gpu in self.gpus if gpu.uuid]

    @property
    def names(self) -> str:
        return ", ".join(f"GPU {gpu.index}" for gpu in self.gpus)


@contextmanager
def reserve(wanted: GpuRequirements, wait: bool, reporter: EventReporter) -> Iterator[Reservation]:
    if wanted.count == 0:
        yield Reservation([])
        return
    is_waiting = False
    while True:
        found = survey()
        try:
            chosen = choose(wanted, found)
        except GpusBusy as busy:
            if not wait:
                raise
            if not is_waiting:
                reporter.note(f"Waiting: {busy.problem}")
                reporter.event(Waiting())
                is_waiting = True
            time.sleep(POLL_SECONDS * random.uniform(0.5, 1.5))
            continue
        with ExitStack() as held:
            if (descriptors := _lock_all(chosen, held)) and _still_idle(chosen):
                yield Reservation(chosen, found.driver, descriptors)
                return
        # Another launch got one of them first. Survey again for what is left.
        time.sleep(random.uniform(0.01, 0.1))


def _lock_all(gpus: list[Gpu], held: ExitStack) -> tuple[int, ...]:
    descriptors = []
    for gpu in gpus:
        assert gpu.uuid is not None
        if (descriptor := try_lock(gpu.uuid)) is None:
            return ()
        held.callback(os.close, descriptor)
        descriptors.append(descriptor)
    return tuple(descriptors)


def _still_idle(gpus: list[Gpu]) -> bool:
    """Checks again, with the locks held, that the GPUs are idle. Programs other than Scorewright take no lock."""
    idle = {gpu.uuid for gpu in probe().gpus if gpu.state == "idle"}
    return all(gpu.uuid in idle for gpu in gpus)
