"""Each rank writes its progress to a file once a second, for the watchdog."""

import json
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

BEAT_SECONDS = 1


@dataclass
class Beat:
    count: int = 0
    """Increases every second while the process is alive."""
    marks: int = 0
    """Increases at points that all ranks pass in the same order, so the rank with the fewest is the straggler."""
    work: int = 0
    """Increases with any progress."""
    on_disk: int = 0
    """Nonzero while the rank is reading or writing weights."""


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
    def disk_io(self) -> Iterator[None]:
        """Marks slow disk I/O, such as loading weights. It is not a hang as long as the heartbeat continues."""
        self._beat.on_disk += 1
        try:
            yield
        finally:
            self._beat.on_disk -= 1
            self.work()

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Marks a wait for other ranks. Even amid disk I/O it is not progress, or a stalled peer would never show."""
        on_disk, self._beat.on_disk = self._beat.on_disk, 0
        self.mark()
        try:
            yield
        finally:
            self._beat.on_disk += on_disk
