"""What a rehearsed update asks of a GPU: its launches, and how often the host waits for it."""

import json

import pytest

from core.protocol.findings import Computation
from core.protocol.job import RehearseJob
from core.protocol.rehearsal import Rehearsal, RowSize
from core.recipe.schema import Recipe
from trainer.rehearsal.step import rehearse_rank
from trainer.runtime.deepspeed_import import disable_deepspeed_ops


@pytest.fixture
def launches(models):
    def count(rows, passes=1, **compute):
        disable_deepspeed_ops("cpu")
        config, own = json.loads((models("llama") / "config.json").read_text()), [RowSize(prefix=40, suffixes=(20, 10))]
        rehearsal = Rehearsal(
            config=config, tokens_per_tile=0, ranks=2, rows_in_memory=0, passes={0: [own * rows] * passes}
        )
        job = RehearseJob(
            kind="rm", recipe=Recipe().changed("compute", **compute), computation=Computation(), rehearsal=rehearsal
        )
        return rehearse_rank(job, 0).launches, config["num_hidden_layers"]

    return count


def test_a_pass_launches_the_same_whatever_its_rows_and_never_waits(launches):
    (few, layers), (many, _), (twice, _) = launches(2), launches(9), launches(3, passes=2)
    assert few == many and few.attention == 2 * layers and twice.attention == 4 * layers
    assert few.operations < 100 * layers + 300
    # Once for the loss and the norm, and once for the check that the first updates move the weights.
    assert few.syncs == twice.syncs == 2


def test_the_counts_show_what_the_plain_kernels_and_offloading_cost(launches):
    plain, layers = launches(9, kernels="plain", offload=True)
    assert plain.attention == 2 * 2 * 9 * layers and plain.syncs > 2 + layers
