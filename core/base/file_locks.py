"""File locks as proof that a process is alive. They work across containers, and never go stale."""

import fcntl
from pathlib import Path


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
