"""How the supervisors of one run on several nodes keep track of each other, through the shared run folder.

Reference: commands > train > Several nodes

Run the same command on each node, with `--nodes`, `--node-rank`, `--master` and `--run-id`. The run folder must be on a
shared file system that supports `flock`. `resume` takes the same four, with a new `--run-id`.

- Node 0 creates the run folder, shows the progress and writes the receipt. The others wait up to 10 minutes for it.
- If the nodes differ in recipe, inputs, source, packages, GPU model or driver, they refuse to start, and say what
  differs.
- When a node dies, the others exit with an error within 40 s.
- Containers use the host's network. Without libibverbs, NCCL silently falls back to TCP. The images include it, and
  with `venv` the host must have it.
- The process group's port has no authentication, so use a trusted network. The ranks of a single node meet through a
  private file, and listen only on the loopback interface.
"""

import itertools
import re
import signal
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from core.base.documents import Document
from core.base.errors import BadInput, NoResources, RunFailed, ScorewrightError, full_disk, listing
from core.protocol.events import FULL_DISK_EXIT_CODE, ErrorRecord, Failure
from core.protocol.job import Cluster
from core.stored.run_folder import RunFolder
from harness.host.machine import free_disk
from harness.receipts.changes import changes_between
from harness.receipts.record import NodeRecord

# Finds the root cause among the errors of a launch. Once one rank fails, the others fail in turn.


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


BEAT_SECONDS = 2
SILENCE_SECONDS = 30
"""A node with no heartbeat for this long is presumed dead."""
JOIN_SECONDS = 600


class Claims(Document):
    values: dict[str, Any]


class Ending(Document):
    record: NodeRecord
    error: ErrorRecord | None

    def as_error(self, node: int) -> ScorewrightError:
        assert self.error is not None
        return self.error.model_copy(update={"hint": "See that node's output."}).as_error(f"node {node} ended: ")


def rendezvous_folder(root: Path, run_id: str) -> Path:
    return root / ".nodes" / run_id


class Peers:
    """The supervisors on the other nodes. A single-node run has none, and the methods do nothing."""

    def __init__(self, root: Path, run_id: str | None, cluster: Cluster) -> None:
        self._folder = rendezvous_folder(root, run_id or "")
        self._own = cluster.node_rank
        self._others = [node for node in range(cluster.nodes) if node != self._own]
        self._heard = dict.fromkeys(self._others, ("", time.monotonic()))
        if self._others:
            threading.Thread(target=self._beat, daemon=True).start()

    def agree(self, subject: str, values: dict[str, Any]) -> None:
        """Acts as a barrier across the nodes, and raises if their `values` differ."""
        if not self._others:
            return
        Claims(values=values).write(self._path(self._own, subject))
        own = Claims.read(self._path(self._own, subject)).values
        for node in self._others:
            while not self._path(node, subject).exists():
                self.check()
                time.sleep(0.2)
            theirs = Claims.read(self._path(node, subject)).values
            if differing := changes_between(own, theirs):
                lines = [
                    f"{each.label}: {each.before} on node {self._own}, {each.now} on node {node}." for each in differing
                ]
                raise BadInput(
                    f"the nodes differ, so none of them starts.\n{listing(lines)}",
                    "Give every node the same command, files, version of Scorewright and kind of GPU.",
                )

    def check(self) -> None:
        """Raises if another node has failed or gone silent."""
        for node in self._others:
            ending = self._ending(node)
            if ending and ending.error:
                raise ending.as_error(node)
            if not ending and (problem := self._silence(node)):
                raise RunFailed(problem, "See that node's output, and check that all nodes share the --out folder.")

    def root_cause(self, error: ScorewrightError) -> ScorewrightError:
        """Returns the error to report. After a lost connection, first waits to raise the other node's own failure."""
        if not self._others or not isinstance(error, LostPeer):
            return error
        deadline = time.monotonic() + SILENCE_SECONDS + 2 * BEAT_SECONDS
        while time.monotonic() < deadline:
            self.check()
            time.sleep(0.2)
        return error

    def end(self, ending: Ending) -> None:
        if self._others:
            ending.write(self._path(self._own, "ending"))

    def await_ending(self, node: int, longest_seconds: float) -> Ending | None:
        deadline = time.monotonic() + longest_seconds
        while not (ending := self._ending(node)) and not self._silence(node) and time.monotonic() < deadline:
            time.sleep(0.2)
        return ending

    def _ending(self, node: int) -> Ending | None:
        path = self._path(node, "ending")
        return Ending.read(path) if path.exists() else None

    def _silence(self, node: int) -> str | None:
        """Returns a message if the node's heartbeat has stopped or never started."""
        # Use a counter and the local clock, because the nodes' clocks may disagree.
        last, since = self._heard[node]
        with suppress(OSError):
            if (beat := self._path(node, "beat").read_text()) not in ("", last):
                last, since = self._heard[node] = beat, time.monotonic()
        if time.monotonic() - since < (SILENCE_SECONDS if last else JOIN_SECONDS):
            return None
        return f"node {node} has been silent for {SILENCE_SECONDS} s." if last else f"node {node} never joined."

    def _beat(self) -> None:
        for count in itertools.count():
            with suppress(OSError):
                self._path(self._own, "beat").write_text(str(count))
            time.sleep(BEAT_SECONDS)

    def _path(self, node: int, subject: str) -> Path:
        return self._folder / f"{node}.{subject}"
