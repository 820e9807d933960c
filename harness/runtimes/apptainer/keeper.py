"""The parent of one Apptainer command. It runs as a script, in a session of its own, with only the standard library.

A killed Apptainer leaves its FUSE helpers running, and they would keep any lock that they had inherited. So the GPU
locks are held here, and this process ends what remains, even if the supervisor is gone by then.
"""

import ctypes
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

PR_SET_PDEATHSIG = 1
PATIENCE_SECONDS = 60


def end_session(session: int) -> None:
    """Kills the session's processes, except this one, and waits for them.

    The ranks have sessions of their own, but the kernel ends them before the container's first process.
    """
    deadline = time.monotonic() + PATIENCE_SECONDS
    while (members := _live_members(session)) and time.monotonic() < deadline:
        for pid in members:
            with suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.02)


def _live_members(session: int) -> list[int]:
    members = []
    for pid in (int(path.name) for path in Path("/proc").iterdir() if path.name.isdecimal()):
        with suppress(OSError):
            if pid != os.getpid() and os.getsid(pid) == session:
                status = Path(f"/proc/{pid}/status").read_bytes()
                # A process shows as a zombie as soon as its first thread has ended.
                if b"\nState:\tZ" not in status or b"\nThreads:\t1\n" not in status:
                    members.append(pid)
    return members


def _signal_at_parents_death(number: int) -> None:
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, number)


def keep(command: list[str], scratch: str, parent: int, ends_with_parent: bool, passed: list[int]) -> int:
    """Runs the command with the descriptors in `passed`, and returns its exit code as a shell would."""
    for number in (signal.SIGTERM, signal.SIGHUP):  # Slurm signals every process, and the trainer needs time to save
        signal.signal(number, lambda number, frame: None)
    signal.signal(signal.SIGQUIT, lambda number, frame: sys.exit(1))
    if ends_with_parent:
        _signal_at_parents_death(signal.SIGQUIT)
    try:
        # The trainer must not outlive its GPU locks.
        child = subprocess.Popen(command, pass_fds=passed, preexec_fn=lambda: _signal_at_parents_death(signal.SIGKILL))
        for descriptor in passed:
            os.close(descriptor)
        exit_code = child.wait()
        return exit_code if exit_code >= 0 else 128 - exit_code
    finally:
        end_session(os.getpid())
        if os.getppid() != parent:
            shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    sys.exit(keep(sys.argv[2:], **json.loads(sys.argv[1])))
