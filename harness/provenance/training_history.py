"""Finds the runs that made a model, and the rows that each of them trained on."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from core.base.errors import BadInput
from core.recipe.sources import is_local
from core.stored.export import METADATA_FILE
from core.stored.run_folder import PARENT_ROWS, TRAINED_ROWS, RunFolder
from core.stored.trained_rows import ParentRows, TrainedRows, Training
from harness.inputs.adapter import AdaptedPlace
from harness.inputs.hub import Folder, Place, open_folder
from harness.inputs.model import ModelFiles
from harness.inputs.run_models import own_name
from harness.receipts.statement import Receipt
from harness.report.reporter import Reporter

RECEIPT = "receipt.json"


@dataclass(frozen=True)
class TrainingHistory:
    reporter: Reporter

    def of(self, model: ModelFiles) -> list[Training]:
        """Returns the model's own training and then its parents'. Someone else's model has one, with unknown rows."""
        name, place = own_name(Path(model.name)) if is_local(model.name) else model.name, model.place
        own = place.adapter if isinstance(place, AdaptedPlace) else place
        if found := self._find(name, Path(model.name) if is_local(model.name) else None, own):
            return found
        below = []
        if isinstance(place, AdaptedPlace):
            folder = place.base.path if isinstance(place.base, Folder) else None
            below = self._find(f"the base of {name}", folder, place.base)
        return [Training(name=name, rows=None), *below]

    def of_base(self, model: ModelFiles) -> list[Training]:
        """Like `of`, but a plain language model from elsewhere is where the chain ends, and is not part of it."""
        found = self.of(model)
        is_tuned = model.has_head or isinstance(model.place, AdaptedPlace) or METADATA_FILE in model.place.names
        return found if is_tuned or found[0].rows else []

    def _find(self, name: str, folder: Path | None, place: Place) -> list[Training]:
        """Returns nothing for a model that no run here made. A damaged record counts as unknown."""
        try:
            return self._read(name, folder, place)
        except BadInput as error:
            self.reporter.note(f"warning: what {name} was trained on is unknown, because {error.problem}")
            return [Training(name=name, rows=None)]

    def _read(self, name: str, folder: Path | None, place: Place) -> list[Training]:
        run, step = _enclosing_run(folder) if folder else (None, None)
        if run and TRAINED_ROWS not in place.names:
            place = open_folder(run.root, deep=False)
        if TRAINED_ROWS in place.names:
            rows = TrainedRows.read(place.fetch(TRAINED_ROWS))
            parents = ParentRows.read(place.fetch(PARENT_ROWS)).parents if PARENT_ROWS in place.names else _lost(place)
            return [Training(name=name, rows=rows if step is None else rows.until(step)), *parents]
        return [Training(name=name, rows=None), *_lost(place)] if _receipt_in(place) else []


def _enclosing_run(folder: Path) -> tuple[RunFolder | None, int | None]:
    """Returns the run that this folder is, or is an output of. For a checkpoint, also returns its step."""
    for path in (folder, folder.resolve()):  # either it or checkpoints/ may be a link
        step, run = re.fullmatch(r"step-(\d+)", path.name), RunFolder(path.parent.parent)
        if step and path.parent.name.startswith("checkpoint") and run.receipt.exists():
            return run, int(step[1])
    folder = folder.resolve()
    above = RunFolder(folder.parent)
    run = above if folder in (above.model, above.best_model, above.adapter) else RunFolder(folder)
    # A lone receipt beside a folder named model/ may well be another run's.
    return run if run.receipt.exists() and run.recipe.exists() else None, None


def _receipt_in(place: Place) -> Receipt | None:
    with suppress(BadInput):  # other tools write a receipt.json too
        return Receipt.read(place.fetch(RECEIPT)) if RECEIPT in place.names else None
    return None


def _lost(place: Place) -> list[Training]:
    """For a place with no record of parents: returns an unknown one if the receipt shows that it was deleted."""
    receipt = _receipt_in(place)
    if receipt and (receipt.record.parent or receipt.record.started_from):
        return [Training(name=receipt.recipe.model.source, rows=None)]
    return []
