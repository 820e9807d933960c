"""Finds the root cause among the errors of a launch. Once one rank fails, the others fail in turn."""

import re
import signal
from pathlib import Path

from core.base.errors import NoResources, RunFailed, ScorewrightError
from core.base.explain import full_disk
from core.protocol.failure import FULL_DISK_EXIT_CODE, Failure
from core.protocol.run_folder import RunFolder
from harness.host.machine import free_disk


class Crash(RunFailed):
    """A rank died, hung or raised for a reason that the trainer does not recognize. A restart may help."""


class LostPeer(Crash):
    """A rank lost its connection, and no rank of this node has a failure that explains it."""


def oom_kills() -> int:
    """Returns how many processes the kernel's OOM killer has killed, including those in containers."""
    found = re.search(r"^oom_kill (\d+)$", Path("/proc/vmstat").read_text(), re.MULTILINE)
    return int(found[1]) if found else 0


def has_real_failure(run: RunFolder) -> bool:
    return not all(Failure.read(path).is_consequence for path in run.failures.glob("*.json"))


def first_cause(run: RunFolder, exit_code: int, oom_kills_since_start: int) -> ScorewrightError:
    failures = sorted(map(Failure.read, run.failures.glob("*.json")), key=lambda each: (each.is_consequence, each.time))
    # On a full disk nothing can record a failure, not even the watchdog, which sees no heartbeats.
    is_full = exit_code == FULL_DISK_EXIT_CODE or free_disk(run.root) == 0
    if is_full and all(each.is_consequence for each in failures):
        return full_disk("The trainer could not write to the run's folder.")
    if failures and failures[0].signal is None:
        first = failures[0]
        where = "" if first.rank is None else f"rank {first.rank} failed: "
        if first.cause == "known":
            return first.error.as_error(where)
        return (LostPeer if first.cause == "lost_peer" else Crash)(where + first.error.problem, first.error.hint)
    who = f"rank {failures[0].rank}" if failures else "the trainer"
    killed_by = failures[0].signal if failures else -exit_code if exit_code < 0 else exit_code - 128
    if killed_by == signal.SIGKILL and oom_kills_since_start:
        return NoResources(
            f"the host ran out of memory, and the kernel killed {who}.",
            "Free some memory, use fewer ranks, or lower compute.micro_batch_tokens. Under Slurm, raise --mem.",
        )
    if killed_by in signal.valid_signals():
        return Crash(f"{who} was killed by a signal: {signal.strsignal(killed_by or 0)} ({killed_by}).")
    last_lines = run.log.read_text(errors="replace").strip().splitlines()[-8:]
    return Crash("\n".join([f"the trainer ended with exit code {exit_code}:", *last_lines]))
