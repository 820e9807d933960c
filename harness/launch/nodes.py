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
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from core.base.documents import Document
from core.base.errors import BadInput, RunFailed, ScorewrightError, listing
from core.protocol.events import ErrorRecord
from core.protocol.job import Cluster
from harness.receipts.changes import changes_between
from harness.receipts.record import NodeRecord

BEAT_SECONDS = 2
SILENCE_SECONDS = 30
"""A node with no heartbeat for this long is presumed dead."""
JOIN_SECONDS = 600


class NodeValues(Document):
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
        NodeValues(values=values).write(self._path(self._own, subject))
        own = NodeValues.read(self._path(self._own, subject)).values
        for node in self._others:
            while not self._path(node, subject).exists():
                self.check()
                time.sleep(0.2)
            theirs = NodeValues.read(self._path(node, subject)).values
            if differing := changes_between(own, theirs):
                lines = [
                    f"{each.label}: {each.before} on node {self._own}, {each.now} on node {node}." for each in differing
                ]
                raise BadInput(
                    f"the nodes differ, so none of them starts.\n{listing(lines)}",
                    "Give every node the same command, files, version of Scorewright and kind of GPU.",
                    cause="nodes_differ",
                )

    def check(self) -> None:
        """Raises if another node has failed or gone silent."""
        for node in self._others:
            ending = self._ending(node)
            if ending and ending.error:
                raise ending.as_error(node)
            if not ending and (problem := self._silence(node)):
                raise RunFailed(
                    problem,
                    "See that node's output, and check that all nodes share the --out folder.",
                    cause="node_missing",
                )

    def root_cause(self, error: ScorewrightError) -> ScorewrightError:
        """Returns the error to report. After a lost connection, first waits to raise the other node's own failure."""
        if not self._others or error.cause != "lost_peer":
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
