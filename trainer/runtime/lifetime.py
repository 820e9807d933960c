"""Ties the trainer's processes to their parents, so that none stays on a GPU after its reservation ends."""

import ctypes
import fcntl
import os
import signal
import threading
from collections.abc import Callable

from core.base.errors import RunFailed
from core.base.file_locks import is_locked
from core.protocol.run_folder import RunFolder

PR_SET_PDEATHSIG = 1


def die_with_parent() -> None:
    """Makes this rank die with its launcher. Each rank has its own session, so a group kill would miss it."""
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def follow_supervisor(run: RunFolder, when_gone: Callable[[], object]) -> None:
    """Takes the trainer's lock, and calls `when_gone` from a thread when the supervisor exits.

    The lock is taken before the supervisor is checked, so that `resume` always finds one of the two locks held.
    """
    fcntl.flock(os.open(run.trainer_lock, os.O_WRONLY | os.O_CREAT, 0o666), fcntl.LOCK_EX)
    if not is_locked(run.supervisor_lock):
        raise RunFailed("the supervisor is gone.")

    def wait() -> None:
        with run.supervisor_lock.open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH)
        when_gone()

    threading.Thread(target=wait, daemon=True).start()
