"""The request to save a checkpoint and stop."""

import signal
from collections.abc import Callable

from core.protocol.run_folder import RunFolder


def on_stop_signal(handle: Callable[[], object]) -> None:
    """Calls `handle` on SIGTERM, and also on SIGHUP unless the process runs under `nohup`."""
    is_under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    for number in (signal.SIGTERM,) if is_under_nohup else (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, frame: handle())


class StopRequest:
    """Tracks whether a stop was requested: by a file in the work folder, or by SIGTERM, which Slurm sends to all ranks.

    The harness uses the file, because container engines and torchrun follow a signal with SIGKILL long before an
    80 GB checkpoint can be saved.
    """

    def __init__(self, run: RunFolder) -> None:
        self._file = run.stop_request
        self._signalled = False
        on_stop_signal(self._receive)

    def _receive(self) -> None:
        self._signalled = True

    def is_requested(self) -> bool:
        return self._signalled or self._file.exists()
