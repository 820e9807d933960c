"""Finds the first real cause among the errors of a launch. Ranks fail in a chain once one of them goes."""

import re
import signal
from pathlib import Path

from core.base.errors import NoResources, RunFailed, ScorewrightError, error_with_code, full_disk
from core.protocol.job import FULL_DISK_EXIT_CODE, Failure
from core.protocol.run_folder import RunFolder

# torchrun ends the other ranks with SIGTERM once one has failed.
CONSEQUENCES = (signal.SIGTERM,)
LOST_PEER = re.compile("Connection (closed|reset) by peer|Broken pipe|NCCL communicator was aborted|ncclRemoteError")


class Crash(RunFailed):
    """A rank died, hung or raised for a cause that the trainer does not know. Starting again may help."""


def oom_kills() -> int:
    """How many processes the kernel has killed for memory, in containers too."""
    found = re.search(r"^oom_kill (\d+)$", Path("/proc/vmstat").read_text(), re.MULTILINE)
    return int(found[1]) if found else 0


def is_consequence(failure: Failure) -> bool:
    return failure.signal in CONSEQUENCES or bool(LOST_PEER.search(failure.problem))


def has_real_failure(run: RunFolder) -> bool:
    return not all(is_consequence(Failure.read(path)) for path in run.failures.glob("*.json"))


def first_cause(run: RunFolder, exit_code: int, oom_kills_since_start: int) -> ScorewrightError:
    failures = sorted(
        map(Failure.read, run.failures.glob("*.json")), key=lambda each: (is_consequence(each), each.time)
    )
    if exit_code == FULL_DISK_EXIT_CODE and all(map(is_consequence, failures)):
        return full_disk("The trainer could not write to the run's folder.")
    see_log = f"The full log is {run.log}."
    if failures and failures[0].signal is None:
        first = failures[0]
        where = "" if first.rank is None else f"rank {first.rank} failed: "
        if first.is_crash:
            return Crash(where + first.problem, first.hint or see_log)
        return error_with_code(first.exit_code, where + first.problem, first.hint or see_log)
    who = f"rank {failures[0].rank}" if failures else "the trainer"
    killed_by = failures[0].signal if failures else -exit_code if exit_code < 0 else exit_code - 128
    if killed_by == signal.SIGKILL and oom_kills_since_start:
        return NoResources(
            f"the host ran out of memory, and the kernel killed {who}.",
            "Free some memory, use fewer ranks, or lower compute.micro_batch_tokens. Under Slurm, raise --mem.",
        )
    if killed_by in signal.valid_signals():
        return Crash(f"{who} was killed by a signal: {signal.strsignal(killed_by or 0)} ({killed_by}).", see_log)
    last_lines = run.log.read_text(errors="replace").strip().splitlines()[-8:]
    return Crash("\n".join([f"the trainer ended with exit code {exit_code}:", *last_lines]), see_log)
