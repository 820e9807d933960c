"""Ties the trainer's processes to their parents, so that none is left on a GPU that nobody has reserved."""

import ctypes
import fcntl
import os
import signal
import threading
from collections.abc import Callable
from pathlib import Path

from core.base.errors import RunFailed
from core.protocol.run_folder import RunFolder

PR_SET_PDEATHSIG = 1


def is_locked(path: Path) -> bool:
    """Whether a live process holds this file. Unlike a process id, that can be asked from a container."""
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


def die_with_parent() -> None:
    """torchrun gives each rank a session of its own, so killing torchrun's group would not reach it."""
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def follow_supervisor(run: RunFolder, when_gone: Callable[[], object]) -> None:
    """Holds the trainer's lock from now on. That comes first, so that `resume` always finds one lock held."""
    fcntl.flock(os.open(run.trainer_lock, os.O_WRONLY | os.O_CREAT, 0o666), fcntl.LOCK_EX)
    if not is_locked(run.supervisor_lock):
        raise RunFailed("the supervisor is gone.")

    def wait() -> None:
        with run.supervisor_lock.open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH)
        when_gone()

    threading.Thread(target=wait, daemon=True).start()


def on_stop_signal(handle: Callable[[], object]) -> None:
    """SIGHUP means the same as SIGTERM, except under `nohup`."""
    is_under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    for number in (signal.SIGTERM,) if is_under_nohup else (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, frame: handle())


class StopRequest:
    """The request to checkpoint and stop. It goes through a file, as Docker and torchrun both follow a signal
    with a kill long before 80 GB are saved. Slurm sends SIGTERM to every process, so that means the same."""

    def __init__(self, run: RunFolder) -> None:
        self._file = run.stop_request
        self._signalled = False
        on_stop_signal(self._receive)

    def _receive(self) -> None:
        self._signalled = True

    def is_made(self) -> bool:
        return self._signalled or self._file.exists()
