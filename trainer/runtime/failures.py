"""Records why a process of the trainer failed, for the harness to read."""

import re
import time
from pathlib import Path

from core.base.errors import RunFailed, ScorewrightError
from core.base.explain import explain, is_full_disk
from core.protocol.failure import FULL_DISK_EXIT_CODE, ErrorRecord, Failure, FailureCause

# Gloo and NCCL report a lost peer as a plain RuntimeError, so only their text identifies it.
LOST_PEER = re.compile("Connection (closed|reset) by peer|Broken pipe|NCCL communicator was aborted|ncclRemoteError")


def record_failure(error: Exception, rank: int | None, path: Path) -> int:
    """Writes the `Failure`, and returns the exit code that the process should end with."""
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
