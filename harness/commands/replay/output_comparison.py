"""Compares the outputs that the user holds, or else their hashes in the receipt, with those of the replay."""

from contextlib import suppress

from core.base.errors import BadInput
from core.protocol.checkpoint import STATE
from core.recipe.loading import load_recipe
from core.recipe.sources import with_logical_names
from harness.commands.replay import output_rules as rules
from harness.commands.replay.held_outputs import HeldOutputs
from harness.commands.replay.judge import Judge
from harness.commands.replay.meanings import NAME_THEIR_INPUTS, REWORDED, meaning
from harness.commands.replay.replayed_outputs import Output, ReplayedOutputs
from harness.commands.replay.verdict import FileCoverage
from harness.host.input_files import guard_of, hash_files, refuse_if_changed
from harness.host.paths import RECIPES
from harness.receipts.run_files import recipe_text
from harness.receipts.statement import Receipt

CAUSES = {
    "weights": "The published model is not the one that this training produces.",
    "evaluation": "The held-out rows or the recorded evaluation were changed.",
    "checkpoint": "The checkpoint is not one that this training passes through.",
    "record": "The file was edited, together with its hash in the receipt.",
}
MAX_MEANING_BYTES = 1 << 28


class OutputComparison:
    def __init__(
        self, held: HeldOutputs, replayed: ReplayedOutputs, judge: Judge, *, from_start: bool, saves_any_step: bool
    ) -> None:
        """`saves_any_step` is false for a recorded release, which saves only where the recipe schedules it."""
        self._held, self._replayed, self._judge = held, replayed, judge
        self._from_start, self._saves_any_step = from_start, saves_any_step
        self._receipt = held.receipt
        self._files = held.held | {
            file.name: file
            for file in hash_files({name: path for name, path in held.others.items() if name in replayed.files})
        }
        self._expected = replayed.files | self._expected_checkpoints()
        # The replay's own recipe.yaml has this host's settings. The run's must say what its receipt says.
        self._expected["recipe.yaml"] = Output.of_text(recipe_text(self._receipt.recipe, self._receipt.written_keys))
        self._has_other_names = _input_names(self._receipt) != _input_names(replayed.receipt)
        self.coverage = FileCoverage(not_compared=dict(held.left_out))

    def run(self) -> FileCoverage:
        """Tells the judge of the first difference, and returns what was compared."""
        refuse_if_changed(self._files.values())
        names = {*self._held.claimed, *self._files, *self._expected}
        order = list(CAUSES)
        for name in sorted(names, key=lambda name: (order.index(rules.part_of(name)), _rank_in_part(name), name)):
            if problem := self._compare(name):
                part, step = rules.part_of(name), self._receipt.record.steps_done
                self._judge.differs(step, part, problem, self._judge.likely(CAUSES[part]))
        strays = (name for name in self._held.others if name not in self._files)
        self.coverage.not_compared |= dict.fromkeys(strays, "it is not an output of the run")
        return self.coverage

    def _expected_checkpoints(self) -> dict[str, Output]:
        expected: dict[str, Output] = {}
        for step in self._held.checkpoints():
            state = self._content(f"checkpoints/step-{step}/{STATE}")
            expected |= self._replayed.checkpoint(step, self._receipt.invocation, state)
        return expected

    def _compare(self, name: str) -> str | None:
        """Adds a file to the coverage, and returns how it differs, if it does."""
        file, expected, group = self._files.get(name), self._expected.get(name), rules.group_of(name)
        claimed = file.sha256 if file else self._held.claimed.get(name)
        if claimed is None:
            is_partly_listed = any(rules.group_of(each) == group for each in self._held.claimed)
            is_required = (is_partly_listed and group in rules.EXPORTS) or name == "eval.json"
            is_required &= self._judge.has_same_source or not rules.matches(name, rules.ADDED_LATER)
            return f"the replay wrote {name}, which the receipt does not list." if is_required else None
        if reason := self._why_not_compared(name, is_held=file is not None):
            self.coverage.not_compared[name] = reason
            return None
        if expected is None:
            return f"the run has {name}, which the replay did not write."
        if claimed == expected.sha256:
            (self.coverage.on_disk if file else self.coverage.by_hash).append(name)
        elif file and self._may_differ(name) and self._says_the_same(name, expected):
            self.coverage.by_meaning.append(name)
        elif not file and self._is_known_to_differ(name):
            self.coverage.not_compared[name] = "it is not here, and its wording or names differ from the replay's"
        else:
            return f"the updates match, but {name} differs."
        return None

    def _why_not_compared(self, name: str, is_held: bool) -> str | None:
        is_written = any(rules.group_of(each) == rules.group_of(name) for each in self._expected)
        if not self._judge.expects_same_bits and rules.matches(name, rules.ROUNDED):
            return "it depends on rounding"
        if (step := rules.checkpoint_step(name)) and not is_held:
            return "it is not here"
        if step and not is_written and not self._saves_any_step and step <= self._receipt.record.steps_done:
            return "the recorded release cannot be asked to save at this step"
        if not is_written and not self._from_start and rules.group_of(name) in ("best-model", *rules.EVALUATIONS):
            return "it is from before the replayed steps"
        return None

    def _may_differ(self, name: str) -> bool:
        return not self._judge.has_same_source or self._is_known_to_differ(name)

    def _is_known_to_differ(self, name: str) -> bool:
        is_reworded = not self._judge.has_same_source and rules.matches(name, REWORDED)
        return is_reworded or (self._has_other_names and rules.matches(name, NAME_THEIR_INPUTS))

    def _says_the_same(self, name: str, expected: Output) -> bool:
        with suppress(ValueError, RecursionError, BadInput):
            if name == "recipe.yaml":
                written = load_recipe(str(self._files[name].path), [], RECIPES)
                return with_logical_names(written) == with_logical_names(self._receipt.recipe)
            if (content := self._content(name)) and (other := expected.content()):
                return meaning(name, content, self._receipt) == meaning(name, other, self._replayed.receipt)
        return False

    def _content(self, name: str) -> bytes | None:
        file = self._files.get(name)
        if file is None or file.size > MAX_MEANING_BYTES:
            return None
        with guard_of([file]):
            return file.path.read_bytes()


def _input_names(receipt: Receipt) -> object:
    recipe = receipt.recipe
    data_files = [name for name in receipt.inputs if name.startswith("data/")]
    return recipe.model.source, recipe.model.revision, recipe.data.train, data_files


def _rank_in_part(name: str) -> tuple[bool, bool]:
    """Puts the final model before the other exports, and weights before the files that describe them."""
    return not name.startswith("model/"), not name.endswith(".safetensors")
