"""What every process of the trainer needs, without torch: its environment, its tie to its parent, and its ending.

Reference: environment > Variables > SCOREWRIGHT_RENDEZVOUS

The launcher sets it to the private file through which one node's ranks meet. Do not set it yourself.
"""

import ctypes
import fcntl
import os
import re
import signal
import threading
import time
from collections.abc import Callable
from pathlib import Path

from core.base.errors import RunFailed, ScorewrightError, explain, is_full_disk
from core.base.file_locks import is_locked
from core.protocol.events import FULL_DISK_EXIT_CODE, ErrorRecord, Failure, FailureCause
from core.recipe.schema import ComputeSection
from core.stored.run_folder import RunFolder

RENDEZVOUS = "SCOREWRIGHT_RENDEZVOUS"
"""The file through which the ranks of a single node meet. torch's own store would listen on every interface."""
# Gloo and NCCL report a lost peer as a plain RuntimeError, so only their text identifies it.
LOST_PEER = re.compile("Connection (closed|reset) by peer|Broken pipe|NCCL communicator was aborted|ncclRemoteError")
PR_SET_PDEATHSIG = 1


def rank_environment(compute: ComputeSection) -> dict[str, str]:
    """Returns environment variables that libraries read on import, so they must be set before a rank starts."""
    settings = {
        "OMP_NUM_THREADS": str(compute.threads),
        "MKL_NUM_THREADS": str(compute.threads),
        "PYTHONHASHSEED": "0",
        "TOKENIZERS_PARALLELISM": "false",
    }
    if compute.gpus == 0:
        # Keeps glibc from returning every large tensor to the kernel, which costs a third of a step.
        # Gathered layers do go back, as small tensors that outlive them would split up the room that they leave.
        returned_from = 1 << (23 if compute.is_sharded else 30)
        settings |= {"MALLOC_MMAP_THRESHOLD_": str(returned_from), "MALLOC_TRIM_THRESHOLD_": str(1 << 32)}
        # glibc's caches of small blocks keep freed tensors from merging, so that the heap would grow with each new
        # shape. Huge pages spare it most of its page faults.
        settings["GLIBC_TUNABLES"] = "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0:glibc.malloc.hugetlb=1"
        # By default OpenMP's idle threads spin for milliseconds, on the cores that attention's own threads need.
        settings["GOMP_SPINCOUNT"] = "5000"
    else:
        # Packs vary in size, which would fragment the CUDA allocator's fixed-size segments.
        settings["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"
    if compute.gpus != 0 and compute.deterministic:
        settings |= {"CUBLAS_WORKSPACE_CONFIG": ":4096:8", "NCCL_ALGO": "Ring", "NCCL_NVLS_ENABLE": "0"}
    return settings


def record_failure(error: Exception, rank: int | None, path: Path) -> int:
    """Writes the `Failure` for the harness, and returns the exit code that the process should end with."""
    explained = explain(error)
    cause: FailureCause = "known"
    if isinstance(explained, RunFailed) and not isinstance(error, ScorewrightError):
        cause = "lost_peer" if LOST_PEER.search(str(error)) else "crash"
    try:
        Failure(time=time.time(), rank=rank, cause=cause, error=ErrorRecord.of(explained)).write(path)
    except OSError as write_error:
        if is_full_disk(write_error):
            return FULL_DISK_EXIT_CODE
        raise
    return explained.exit_code


def die_with_parent() -> None:
    """Makes this process die with its parent, so that no rank stays on a GPU after its reservation ends.

    Each rank has its own session, so a group kill would miss it.
    """
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def follow_supervisor(run: RunFolder, when_gone: Callable[[], object]) -> None:
    """Takes the trainer's lock, and calls `when_gone` from a thread when the supervisor exits.

    The lock is taken before the supervisor is checked, so that `resume` always finds one of the two locks held.
    """
    fcntl.flock(os.open(run.trainer_lock, os.O_WRONLY | os.O_CREAT, 0o666), fcntl.LOCK_EX)
    if not is_locked(run.supervisor_lock):
        raise RunFailed("the supervisor is gone.", cause="supervisor_gone")

    def wait() -> None:
        with run.supervisor_lock.open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH)
        when_gone()

    threading.Thread(target=wait, daemon=True).start()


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
