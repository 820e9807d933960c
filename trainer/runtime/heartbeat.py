"""Tells a rank that hangs from one that waits for it, and both from a slow disk."""

import json
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from core.protocol.run_folder import RunFolder

BEAT_SECONDS = 1


@dataclass
class Beat:
    count: int = 0
    """Rises while the process runs at all."""
    marks: int = 0
    """Rises at points that every rank passes in the same order, so the lowest is the one that is waited for."""
    work: int = 0
    """Rises with any progress."""
    on_disk: int = 0


class Heartbeat:
    def __init__(self) -> None:
        self._beat = Beat()

    def start(self, path: Path) -> None:
        def beat() -> None:
            while True:
                self._beat.count += 1
                with suppress(OSError):
                    path.write_text(json.dumps(asdict(self._beat)))
                time.sleep(BEAT_SECONDS)

        threading.Thread(target=beat, daemon=True).start()

    def mark(self) -> None:
        self._beat.marks += 1
        self.work()

    def work(self) -> None:
        self._beat.work += 1

    @contextmanager
    def on_disk(self) -> Iterator[None]:
        """Reading or writing weights may take any time, as long as the process still beats."""
        self._beat.on_disk += 1
        try:
            yield
        finally:
            self._beat.on_disk -= 1
            self.work()


class Watchdog:
    def __init__(self, run: RunFolder, nodes: int, ranks_per_node: int, patience_seconds: float, now: float) -> None:
        self._paths = [run.on_node(rank // ranks_per_node).beat_of(rank) for rank in range(nodes * ranks_per_node)]
        self._patience = patience_seconds
        self._beats = [Beat() for _ in self._paths]
        self._last_heard = [now] * len(self._paths)
        self._last_progress = now

    def hung_ranks(self, now: float) -> list[int]:
        for rank, path in enumerate(self._paths):
            with suppress(OSError, ValueError):  # not there yet, or caught while it is written
                beat, before = Beat(**json.loads(path.read_text())), self._beats[rank]
                if beat.count != before.count:
                    self._beats[rank], self._last_heard[rank] = beat, now
                    if beat.on_disk or beat.work != before.work:
                        self._last_progress = now
        if now - self._last_progress < self._patience:
            return []
        silent = [rank for rank, heard in enumerate(self._last_heard) if now - heard > self._patience / 2]
        fewest = min(beat.marks for beat in self._beats)
        return silent or [rank for rank, beat in enumerate(self._beats) if beat.marks == fewest]
