"""Holds a sweep's later runs to the inputs of its earlier ones, as a file may be edited during days of training."""

from contextlib import suppress

from core.base.errors import BadInput
from core.recipe.sources import is_local, sources_of, value_of, with_sources
from harness.launch.request import Request
from harness.provenance.input_locations import key_of_input, movable_keys
from harness.receipts.statement import Receipt
from harness.receipts.sweep import SweepFolder, SweepPlan

REVISIONS = {"model.source": "model.revision", "data.train": "data.revision"}


def hold_to_earlier_inputs(request: Request, sweep: SweepFolder) -> None:
    """Gives the request the hashes and hub revisions that runs with the same sources have recorded."""
    plan, own = SweepPlan.read(sweep.plan), sources_of(request.recipe)
    for planned, run in zip(plan.runs, sweep.runs(), strict=True):
        with suppress(BadInput):  # it has not begun
            receipt, theirs = Receipt.read(run.receipt), sources_of(planned.recipe)
            shared = {key for key in movable_keys(request.recipe) if own[key] and own[key] == theirs.get(key)}
            shared -= {"model.source"} if "model.base" in plan.varied else set()
            for name, digest in receipt.input_hashes.items():
                if (key := key_of_input(name)[0]) in shared and is_local(own[key] or ""):
                    request.same_inputs.setdefault(name, digest)
            revisions = (key for source, key in REVISIONS.items() if source in shared and key not in plan.varied)
            unset = {key: value_of(receipt.recipe, key) for key in revisions if not value_of(request.recipe, key)}
            request.recipe = with_sources(request.recipe, unset)
