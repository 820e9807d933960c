"""The checks that take a second or so, made before anything is created or downloaded."""

from harness.gpus.availability import survey
from harness.gpus.choosing import GpusBusy, choose
from harness.inputs.data import open_data
from harness.inputs.model import open_model
from harness.reporting import Reporter
from harness.request import Request
from harness.runtimes.engine import connect
from trainer.data.reading import PairReader
from trainer.errors import BadInput
from trainer.job import SPLITS
from trainer.recipe.sources import is_local


def preflight(request: Request, reporter: Reporter) -> None:
    check_local_inputs(request, reporter)
    if request.wanted_gpus.count:
        try:
            choose(request.wanted_gpus, survey())
        except GpusBusy:
            if not request.wait:
                raise
    if request.runtime == "docker":
        if request.allow_unpinned:
            raise BadInput("--allow-unpinned trains with this interpreter's packages.", "Drop --runtime docker.")
        connect().close()


def check_local_inputs(request: Request, reporter: Reporter) -> None:
    recipe = request.recipe
    reader = PairReader(request.kind, recipe)
    if is_local(recipe.model.source):
        open_model(recipe.model, reporter).files()
    for split in SPLITS:
        if is_local(getattr(recipe.data, split) or "") and (source := open_data(recipe.data, split, reporter)):
            reader.check_columns(source.files()[0])
