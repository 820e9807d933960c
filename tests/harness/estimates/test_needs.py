"""The memory estimates, and the advice that is based on them."""

import json
import re

import pytest
import torch

from core.architectures.shape import shape_of
from core.recipe.schema import Recipe
from harness.estimates.fit import Capacity, shortfalls
from harness.estimates.needs import Workload, activation_bytes_per_token
from harness.host.pins import built_in_manifests
from tests.support.packs import load
from trainer.batching.packing import pack_rows


def test_the_advice_for_a_long_row_holds():
    shape, room = (
        shape_of(built_in_manifests("models")["llava-1.5-7b"].facts["config"]),
        Capacity(85 * 10**9, 10**12, 10**12),
    )
    recipe, workload = Recipe().changed("compute", recompute_layers=0), Workload(16_000, 1_000)
    (problem,) = shortfalls(shape, recipe, 1, workload, room)
    assert "micro_batch_tokens" not in problem.hint
    longest = int(re.search(r"no row over ([\d,]+) tokens", problem.hint)[1].replace(",", ""))
    assert longest > 4608 and not shortfalls(shape, recipe, 1, Workload(longest, 1_000), room)


@pytest.mark.parametrize(("name", "precision"), [("llava", "bf16"), ("llava", "fp32"), ("gpt_neox", "bf16")])
def test_the_activation_estimate_is_near_what_autograd_keeps(models, name, precision):
    _, scorer = load(models(name), torch.bfloat16 if precision == "bf16" else torch.float32)
    pack, kept = pack_rows([[[5] * 60 + [6] * 20, [5] * 60 + [7] * 20]] * 4), {}
    weights = {each.data_ptr() for each in scorer.parameters()}

    def keep(tensor):
        # The CPU's attention keeps a mask for each suffix, and CUDA's does not.
        if tensor.untyped_storage().data_ptr() not in weights and tensor.shape[-2:] != (20, 80):
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        scorer(pack)
    shape = shape_of(json.loads((models(name) / "config.json").read_text()))
    estimated = len(pack.token_ids) * activation_bytes_per_token(shape, Recipe().changed("train", precision=precision))
    assert estimated == pytest.approx(sum(storage.nbytes() for storage in kept.values()), rel=0.15)
