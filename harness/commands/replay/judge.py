"""Compares a replay's updates with the recorded ones, as they arrive."""

from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from core.base.errors import listing
from core.protocol.events import StepDone
from harness.commands.replay.verdict import Difference, Verdict
from harness.provenance.diff import PARTS, Row, differing_part
from harness.receipts.changes import ABSENT, Change
from harness.receipts.conditions import Execution
from harness.receipts.record import Attempt
from harness.receipts.statement import Receipt

FINAL_FIGURES = ("accuracy", "sign_accuracy", "loss")


@dataclass
class Judge:
    recorded: dict[int, dict[str, Any]]
    tolerance: float
    other_hardware: list[Change] = field(default_factory=list)
    was_nondeterministic: bool = False
    other_environment: list[Change] = field(default_factory=list)
    losses: dict[int, tuple[float, float]] = field(default_factory=dict)
    """The recorded and the replayed loss, by step."""
    difference: Difference | None = None
    outputs_compared: list[str] = field(default_factory=list)
    final_figures: dict[str, tuple[float, float | None]] = field(default_factory=dict)

    def note_conditions(self, original: Attempt, replayed: Attempt) -> None:
        before = original.execution
        changes = replayed.execution.changes_since(before)
        self.other_hardware += [change for change in changes if _can_change_bits(change, before)]
        self.was_nondeterministic |= bool(before.gpu) and before.compute.get("deterministic") is False
        self.other_environment += replayed.environment.all_changes_since(original.environment)

    @property
    def expects_same_bits(self) -> bool:
        return not self.other_hardware and not self.was_nondeterministic

    def judge_step(self, event: StepDone) -> None:
        step, replayed = event.step, event.metrics
        if self.difference:
            return None
        if step not in self.recorded:
            return self._differs(step, "record", f"metrics.jsonl has no step {step:,}.", "The record is incomplete.")
        recorded = self.recorded[step]
        self.losses[step] = recorded["loss"], replayed["loss"]
        part = differing_part(recorded, replayed)
        if part in ("batch", "lr") or (part and self.expects_same_bits):
            self._differs(step, part, f"step {step:,} differs, in {PARTS[part]}.", self._cause(part, recorded, event))
        return None

    def judge_end(self, original: Receipt, replayed: Receipt, damage: list[str]) -> None:
        """Compares the final weights and metrics with the recorded ones, once the run and its replay have finished.

        `damage` lists how the files in model/ differ from the receipt.
        """
        claimed, found = original.record.metrics or {}, replayed.record.metrics or {}
        step = original.record.steps_done
        if self.difference:
            return None
        if damage:
            return self._differs(step, "weights", damage[0], "The model was changed after the run.")
        if not self.expects_same_bits:
            self.final_figures = {key: (claimed[key], found.get(key)) for key in FINAL_FIGURES if key in claimed}
            changed = [key for key, pair in self.final_figures.items() if not self._is_near(*pair)]
        else:
            names = original.subjects | replayed.subjects
            self.outputs_compared = [name for name in names if name.endswith((".safetensors", ".bin", ".index.json"))]
            changed = [key for key in claimed if claimed[key] != found.get(key)]
        if weights := [
            name for name in self.outputs_compared if original.subjects.get(name) != replayed.subjects.get(name)
        ]:
            cause = self._environment() or "The published model is not the one that this training produces."
            self._differs(step, "weights", f"every update is the same, but {weights[0]} differs.", cause)
        elif changed:
            problem = (
                f"the final {changed[0]} is {found.get(changed[0])}, but the receipt has {claimed.get(changed[0])}."
            )
            self._differs(
                step,
                "evaluation",
                problem,
                self._environment() or "The held-out rows or the recorded metric were changed.",
            )

        return None

    def verdict(self, last_step: int, steps_recorded: int, same_rows: bool) -> Verdict:
        gaps = [abs(recorded - replayed) for recorded, replayed in self.losses.values()]
        relative = fmean(gaps) / max(1e-12, fmean(abs(each) for each, _ in self.losses.values())) if gaps else 0.0
        if not self.difference and last_step not in self.losses:
            problem = f"the replay's schedule ended before step {last_step:,}."
            self._differs(
                max(self.losses, default=0) + 1,
                "record",
                problem,
                "The run was trained on more rows than the replay has.",
            )
        if not self.difference and relative > self.tolerance:
            step = next(
                step for step, pair in self.losses.items() if abs(pair[0] - pair[1]) > self.tolerance * abs(pair[0])
            )
            cause = "Rounding errors accumulate, so try fewer --steps. If early steps also differ, it is not rounding."
            self._differs(step, "loss", f"the losses differ by {relative:.1%} on average, from step {step:,}.", cause)
        nondeterministic = ["compute.deterministic was off."] if self.was_nondeterministic else []
        return Verdict(
            verdict="different" if self.difference else "identical" if self.expects_same_bits else "close",
            first_step=min(self.losses, default=None),
            last_step=max(self.losses, default=None),
            first_difference=self.difference,
            largest_loss_difference=max(gaps, default=0.0),
            relative_loss_difference=relative,
            outputs_compared=self.outputs_compared,
            final_figures=self.final_figures,
            has_fingerprints=all("fingerprint" in self.recorded[step] for step in self.losses),
            other_hardware=_sentences(self.other_hardware) + nondeterministic,
            other_environment=_sentences(self.other_environment),
            steps_recorded=steps_recorded,
            same_rows=same_rows,
        )

    def _is_near(self, claimed: float, found: float | None) -> bool:
        return found is not None and abs(claimed - found) <= self.tolerance * max(0.5, abs(claimed))

    def _differs(self, step: int, part: str, problem: str, cause: str) -> None:
        self.difference = Difference(step=step, part=part, problem=problem, cause=cause)

    def _cause(self, part: str, recorded: Row, event: StepDone) -> str:
        replayed = event.metrics
        if part == "batch":
            cause = "The run was trained on other text, labels or images than these files hold, or with another seed."
            return f"{cause} {self._environment()}".strip() + f"\nThe step's rows:\n{listing(event.places, 32)}"
        if part == "lr":
            rates = f"The learning rate was {recorded['lr']:g} in the run, and {replayed['lr']:g} in the replay"
            return f"{rates}: the run had different optimizer.* keys, or a different number of rows."
        losses = f"The loss was {recorded['loss']!r} in the run, and {replayed['loss']!r} in the replay."
        if part == "gradients":
            return (
                self._environment()
                or "The loss is the same, so look for compute.deterministic=false or a faulty device."
            )
        if len(self.losses) == 1:
            return f"{losses} " + (self._environment() or "The run had different initial weights or loss.* keys.")
        return f"{losses} " + (
            self._environment() or "The previous update used different optimizer.* keys, or a device is faulty."
        )

    def _environment(self) -> str:
        changes = listing(_sentences(self.other_environment))
        return changes and f"The environment differs from the recorded one:\n{changes}"


def _can_change_bits(change: Change, recorded: Execution) -> bool:
    if change.key in ("cpu", "instructions"):
        # On a GPU without offloading, the CPU computes no part of an update. Older receipts may not record the CPU.
        computes = not recorded.gpu or bool(recorded.compute.get("offload"))
        return computes and change.before is not None
    if change.key == "nodes":
        return bool(recorded.gpu)  # on CPUs, the order of a sum depends on the ranks alone
    return change.before is not ABSENT


def _sentences(changes: list[Change]) -> list[str]:
    """Describes each distinct change once, since several segments can report the same one."""
    return list(dict.fromkeys(map(str, changes)))
