"""The checks that take a second or so, made before anything is created or downloaded."""

from harness.gpus.availability import survey
from harness.gpus.choosing import GpusBusy, choose
from harness.inputs.data import open_data
from harness.inputs.model import open_model
from harness.reporting import QuietReporter
from harness.request import Request
from harness.runtimes.engine import connect
from trainer.data.reading import PairReader
from trainer.errors import BadInput
from trainer.job import SPLITS
from trainer.recipe.sources import is_local


def preflight(request: Request) -> None:
    _check_local_inputs(request)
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


def _check_local_inputs(request: Request) -> None:
    """Quietly: the supervisor opens them again, and says what there is to say."""
    recipe, quiet = request.recipe, QuietReporter()
    reader = PairReader(request.kind, recipe)
    if is_local(recipe.model.source):
        open_model(recipe.model, quiet).files()
    for split in SPLITS:
        if is_local(getattr(recipe.data, split) or "") and (source := open_data(recipe.data, split, quiet)):
            reader.check_columns(source.files()[0])
