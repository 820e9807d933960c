"""One file lock per GPU UUID. It works across users, and is released when the last process that holds it exits."""

import fcntl
import os
from contextlib import suppress
from pathlib import Path

from core.base.errors import NoResources
from harness.gpus.probe import describe_process


def lock_folder() -> Path:
    return Path(os.environ.get("SCOREWRIGHT_LOCK_DIR") or "/tmp/scorewright-gpu-locks")


def try_lock(uuid: str) -> int | None:
    """Locks a GPU and returns the lock's file descriptor, or None if another process holds the lock."""
    descriptor = _open(uuid, create=True)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    with suppress(OSError):
        os.utime(descriptor)  # /tmp cleaners delete files by age
    return descriptor


def holder_of(uuid: str) -> str | None:
    if not os.path.lexists(lock_folder() / uuid):
        return None
    descriptor = _open(uuid, create=False)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return _describe_holder(os.fstat(descriptor).st_ino)
    finally:
        os.close(descriptor)
    return None


def _open(uuid: str, create: bool) -> int:
    path = lock_folder() / uuid
    try:
        if create:
            _create(path)
        # Read-only and without O_CREAT, which Linux refuses on another user's file in a sticky folder.
        return os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError as error:
        raise NoResources(
            f"the GPU lock {path} cannot be opened: {error.strerror}.",
            "Its folder needs mode 1777. Or set SCOREWRIGHT_LOCK_DIR to another folder, the same for all users.",
        ) from error


def _create(path: Path) -> None:
    # Clear the umask, so that the folder and file are open to other users from the moment they exist.
    umask = os.umask(0)
    try:
        path.parent.mkdir(mode=0o1777, exist_ok=True)
        with suppress(FileExistsError):
            os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o666))
    finally:
        os.umask(umask)


def _describe_holder(inode: int) -> str:
    with suppress(OSError):
        for fields in map(str.split, Path("/proc/locks").read_text().splitlines()):
            if fields[1:4] == ["FLOCK", "ADVISORY", "WRITE"] and fields[5].endswith(f":{inode}"):
                return describe_process(int(fields[4]))
    return "another run"
