"""Rebuilds the trained rows of a run that kept no record of them, by reading its data again."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from core.base.errors import BadInput
from core.data.reader import SampleReader
from core.data.rows import Sample, read_samples
from core.data.schedule import Schedule
from core.protocol.run_folder import RunFolder
from core.protocol.trained_rows import Training
from core.recipe.schema import REINFORCED, Recipe
from core.recipe.sources import sources_of
from harness.console.reporter import QuietReporter, Reporter
from harness.data.row_hashes import by_step, first_uses, hash_row
from harness.data.staging import GatheredData, gather_data
from harness.host.cache import Cache
from harness.host.input_files import guard_of
from harness.provenance.input_locations import is_built_in, root_of, with_local_inputs
from harness.receipts.statement import Receipt


@dataclass(frozen=True)
class OlderRun:
    name: str
    receipt: Receipt
    home: RunFolder
    scratch: Path
    cache: Cache
    reporter: Reporter

    def trainings(self, step: int | None, evaluated: str | None) -> list[Training]:
        """The data counts only if it gives the receipt's digest of the training rows. Otherwise they are unknown."""
        recorded, found = (self.receipt.record.data or {}).get("train", {}), Training(name=self.name, rows=None)
        takes_images = bool(recorded.get("images"))
        for recipe in self._candidates(evaluated):
            self.reporter.stage(f"Looking for the rows that {self.name} trained on in {recipe.data.train}")
            with suppress(BadInput, OSError):
                reader = SampleReader(self.receipt.kind, recipe, takes_images)
                data = gather_data(reader, self.scratch, self.cache, QuietReporter())
                if data.staged.splits["train"].counts.sha256 == recorded.get("sha256"):
                    found = self._training(data, recorded.get("used"), step)
                    break
        return [
            found,
            *([Training(name=f"the SFT term of {self.name}", rows=None)] * bool(self.receipt.recipe.data.sft)),
        ]

    def _candidates(self, evaluated: str | None) -> Iterator[Recipe]:
        """Yields the recipe with the run's own data, if that is on this machine, and then with `evaluated`."""
        receipt = self.receipt
        for moved in ({}, {"data.train": evaluated})[: 1 + bool(evaluated)]:
            recipe = with_local_inputs(receipt.recipe, self.home, receipt, moved)
            if receipt.inputs_in("data/eval") and not recipe.data.mix:  # so that the held-out file may be gone
                recipe = recipe.changed("data", eval=None, eval_fraction=0)
            needed = {key: each for key, each in sources_of(recipe).items() if key.endswith(".train")}
            if all(key in moved or is_built_in(each) or root_of(key, each, receipt) for key, each in needed.items()):
                yield recipe

    def _training(self, data: GatheredData, used: int | None, step: int | None) -> Training:
        with guard_of(data.rows):
            samples = filter(self._is_usable, read_samples(data.folder / "train.jsonl"))
            rows = [each for sample in samples for each in [hash_row(sample)] * sample.copies]
        if len(rows) != used:  # tokenizing dropped some, which also shifts the others between the steps
            return Training(name=self.name, rows=by_step([rows]), includes_unused=True)
        schedule = Schedule(self.receipt.recipe, len(rows))
        steps = range(1, (schedule.steps if step is None else step) + 1)
        return Training(name=self.name, rows=by_step(first_uses(rows, map(schedule.rows_of, steps))))

    def _is_usable(self, sample: Sample) -> bool:
        is_ranked = bool(sample.labels.ranks and sample.labels.ranks[-1]) or self.receipt.recipe.loss.ties == "train"
        compares = self.receipt.kind not in ("sft", *REINFORCED) and not sample.is_unpaired
        return not compares or (is_ranked and len(set(sample.responses)) > 1)
