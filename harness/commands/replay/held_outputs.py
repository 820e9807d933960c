"""A run's outputs as the user holds them, checked against the receipt before anything is trained."""

from collections.abc import Iterator
from contextlib import suppress

from core.base.errors import BadInput
from core.protocol.checkpoint import MANIFEST, STATE, CheckpointManifest, CheckpointState
from core.protocol.trained_rows import may_be_withheld
from harness.commands.replay import output_rules as rules
from harness.commands.replay.verdict import Difference
from harness.host.input_files import hash_files
from harness.provenance.artifacts import Artifacts, is_inert
from harness.provenance.source_checks import damaged_sources
from harness.receipts.record import RunRecord

CHANGED = "It was changed, added or removed after the run."


class HeldOutputs:
    def __init__(self, artifacts: Artifacts, start_step: int) -> None:
        """Hashes the outputs that are on disk, apart from checkpoints up to `start_step`."""
        self.artifacts, self.receipt = artifacts, artifacts.receipt
        listed = self.receipt.subjects | self.receipt.byproducts
        on_disk = {name: path for name, path in artifacts.files().items() if not rules.matches(name, rules.SCRATCH)}
        self.left_out: dict[str, str] = {}
        names = []
        for name in listed | on_disk:
            if reason := rules.why_unrepeatable(name):
                self.left_out[name] = reason
            elif is_inert(name) and name not in listed:
                self.left_out[name] = "no loader reads it"
            elif name == "metrics.jsonl" and not artifacts.metrics:
                self.left_out[name] = (
                    "it is not here, and the receipt has the updates"
                    if self.receipt.record.updates
                    else "it is not here"
                )
            elif 0 < (rules.checkpoint_step(name) or 0) <= start_step:
                self.left_out[name] = "it is from before the replayed steps"
            elif name != "metrics.jsonl" and rules.group_of(name) != artifacts.home.sources.name:
                names.append(name)
        if _may_keep_a_later_best(self.receipt.record):
            later = [name for name in names if rules.group_of(name) == "best-model"]
            self.left_out |= dict.fromkeys(later, "it may be from an earlier attempt that got further")
            names = [name for name in names if name not in later]
        self.claimed = {name: listed[name] for name in names if name in listed}
        """The hashes in the receipt."""
        outputs = [name for name in names if name in on_disk and (name in listed or rules.part_of(name) != "record")]
        self.others = {name: on_disk[name] for name in names if name in on_disk and name not in outputs}
        """The files that the user may have added. Each is compared only if the replay writes one of its name."""
        self._not_files = [name for name in outputs if not on_disk[name].is_file()]
        paths = {name: on_disk[name] for name in outputs if name not in self._not_files}
        self.held = {file.name: file for file in hash_files(paths)}

    def damage(self) -> Difference | None:
        """Returns the first way in which the files on disk differ from the receipt."""
        step = self.receipt.record.steps_done
        for name, problem in self._problems():
            return Difference(step=step, part=rules.part_of(name), problem=f"{name} {problem}.", cause=CHANGED)
        return None

    def _problems(self) -> Iterator[tuple[str, str]]:
        yield from ((name, "is not a file that can be read") for name in self._not_files)
        expected = self.claimed | self._in_manifests()
        for name, file in self.held.items():
            if name in expected and expected[name] != file.sha256:
                yield name, f"has the hash {file.sha256}, and should have {expected[name]}"
            elif name not in expected and not rules.checkpoint_step(name):
                yield name, "is not in the receipt"
        exports = {rules.group_of(name) for name in self.held}.intersection(rules.EXPORTS)
        for name in self.claimed:
            if name not in self.held and rules.group_of(name) in exports and not may_be_withheld(name):
                yield name, "is missing"
        if self.artifacts.form == "run":
            yield from damaged_sources(self.artifacts.home).items()

    def _in_manifests(self) -> dict[str, str]:
        hashes: dict[str, str] = {}
        for name, file in self.held.items():
            if name == f"{rules.group_of(name)}/{MANIFEST}" and rules.checkpoint_step(name):
                with suppress(BadInput):  # it will differ from the replay's
                    listed = CheckpointManifest.read(file.path).files
                    hashes |= {f"{rules.group_of(name)}/{each}": digest for each, digest in listed.items()}
        return hashes

    def checkpoints(self) -> dict[int, int]:
        """Returns the steps of the checkpoints on disk, each with the `checkpoint.shard_bytes` that it was cut by."""
        steps = filter(None, map(rules.checkpoint_step, self.held))
        found = dict.fromkeys(steps, self.receipt.recipe.checkpoint.shard_bytes)
        for step in found:
            with suppress(BadInput, KeyError):
                state = CheckpointState.read(self.held[f"checkpoints/step-{step}/{STATE}"].path)
                found[step] = state.shard_bytes or found[step]
        return found


def _may_keep_a_later_best(record: RunRecord) -> bool:
    """A resume leaves best-model/ in place, even from an update that it has yet to repeat."""
    furthest = max(attempt.last_step or 0 for attempt in record.attempts)
    return record.status != "finished" and furthest > record.steps_done
