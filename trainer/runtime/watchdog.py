"""Finds hung ranks from their heartbeats, telling them apart from ranks that wait for a peer or a slow disk."""

import json
from contextlib import suppress

from core.protocol.run_folder import RunFolder
from trainer.runtime.heartbeat import Beat


class Watchdog:
    def __init__(self, run: RunFolder, nodes: int, ranks_per_node: int, patience_seconds: float, now: float) -> None:
        self._paths = [run.on_node(rank // ranks_per_node).beat_of(rank) for rank in range(nodes * ranks_per_node)]
        self._patience = patience_seconds
        self._beats = [Beat() for _ in self._paths]
        self._last_heard = [now] * len(self._paths)
        self._last_progress = now

    def hung_ranks(self, now: float) -> list[int]:
        for rank, path in enumerate(self._paths):
            with suppress(OSError, ValueError):  # the file is missing or half written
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
