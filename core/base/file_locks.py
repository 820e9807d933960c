"""Uses file locks to tell whether a process is alive. They work across containers, and never go stale."""

import fcntl
from pathlib import Path


def is_locked(path: Path) -> bool:
    """Whether a live process holds a lock on this file. Unlike checking a process id, this works from a container."""
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False
