"""Ties the trainer's processes to their parents, so that none is left on a GPU that nobody has reserved."""

import ctypes
import fcntl
import os
import signal
import threading
from pathlib import Path

PR_SET_PDEATHSIG = 1


def die_with_parent() -> None:
    """torchrun gives each rank a session of its own, so killing torchrun's group would not reach it."""
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def end_with_supervisor(lock: Path) -> None:
    """The supervisor holds this lock while it lives. Unlike a process id, that works from a container."""
    descriptor = os.open(lock, os.O_RDONLY)

    def wait() -> None:
        fcntl.flock(descriptor, fcntl.LOCK_SH)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=wait, daemon=True).start()
