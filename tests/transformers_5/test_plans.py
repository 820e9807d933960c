"""The sizes that the inspect stage measures, and the rehearsal, for each type."""

import json

import pytest
import torch

from core.protocol.job import RehearseJob
from core.protocol.rehearsal import Companion, Rehearsal, RlRehearsal, RowSize
from core.recipe.loading import override_recipe
from core.recipe.schema import Recipe
from tests.support.command import write_lines
from tests.transformers_5.commands import scorewright
from tests.transformers_5.loading import Ours, proved
from tests.transformers_5.small_models import ENCODERS, TYPES, VISION
from tests.transformers_5.test_types import slow_but
from trainer.batching.packing import pack_rows
from trainer.rehearsal.step import rehearse_rank
from trainer.stages.inspect import PREFIX, SUFFIXES, facts_of


@pytest.mark.slow
def test_the_32b_scorer_fits_eight_gpus_fully_trained(tmp_path):
    rows = write_lines(
        tmp_path / "rows.jsonl", [{"prompt": "a " * 3000, "chosen": "b " * 3000, "rejected": "c " * 3000}] * 70
    )
    plan = json.loads(
        scorewright(
            "plan", "rm", "--recipe", "qwen3-32b", f"data.train={rows}", "data.eval_fraction=0", "--rehearse", "--json"
        ).stdout
    )
    assert plan["rehearsed_gpu_bytes"] <= plan["gpu_bytes"] <= 1.1 * plan["rehearsed_gpu_bytes"]
    assert plan["gpu_bytes"] < plan["available"]["gpu_bytes"] and plan["trainable_parameters"] == 31_984_216_064


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize("name", slow_but(TYPES, "qwen3_moe", "qwen2_5_vl"))
def test_each_type_is_measured_as_it_is_loaded_and_can_be_rehearsed(models, name):
    for kind, overrides in (("rm", ["lora.rank=2", "lora.alpha=2"]), ("rm" if name in ENCODERS else "dpo", [])):
        ours = Ours(models(name), kind, *overrides)
        facts = facts_of(config_of(models(name)), kind == "dpo", ours.recipe)
        shape, everything = facts.shape, {*ours.model.module.parameters(), *ours.network.parameters()}
        assert list(shape.matrices) == [each.numel() for each in ours.trained() if each.ndim > 1]
        assert shape.trainable == sum(each.numel() for each in ours.trained())
        assert shape.trainable + shape.frozen == sum(each.numel() for each in everything)
        assert shape.has_experts == (name == "qwen3_moe") and (shape.image_tokens > 0) == (name in VISION)

    row = RowSize(prefix=40, suffixes=(20, 10), predicted=(20, 10), image_tokens=16 * (name in VISION))
    passes = {0: [[row if shape.shares_prefix else row.unshared()] * 2, []]}
    rehearsal = Rehearsal(config=config_of(models(name)), ranks=2, rows_in_memory=4, passes=passes)
    usage = rehearse_rank(
        RehearseJob(kind=kind, recipe=ours.recipe, rehearsal=rehearsal, computation=facts.computation), 0
    )
    assert usage.sent_in_pass == pytest.approx(4 * shape.trainable / 2, rel=0.01)  # the other rank's half
    assert usage.at_peak["optimizer"] == pytest.approx(12 * shape.trainable / 2, rel=0.01)


@pytest.mark.parametrize(
    "name", slow_but(["qwen3", "gemma2", "gemma3_text", "qwen3_moe", "qwen3_5_text", "gpt2"], "qwen3")
)
def test_the_measured_activations_are_those_that_a_real_pass_keeps(models, name):
    recipe = override_recipe(Recipe(), ["train.precision=fp32", "compute.gpus=0"])
    facts = facts_of(config_of(models(name)), False, recipe)
    whole_layers = facts.computation.model_copy(update={"short_last_layer": False})
    shape, network = facts.shape, Ours(models(name), computation=whole_layers).network.train()
    sequences = [[5] * PREFIX + [6 + index] * each for index, each in enumerate(SUFFIXES)]
    kept, weights = {}, {each.untyped_storage().data_ptr() for each in network.parameters()}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        network(pack_rows([sequences]))
    real = sum(each.untyped_storage().nbytes() for place, each in kept.items() if place not in weights)
    tokens = PREFIX * (1 if shape.shares_prefix else 2) + sum(SUFFIXES)
    assert shape.saved_per_token * shape.layers * tokens == pytest.approx(real, rel=0.1)


@pytest.mark.parametrize("name", slow_but(["qwen2_vl", "qwen2_5_vl"], "qwen2_5_vl"))
def test_on_a_gpu_each_layer_of_qwens_encoder_attends_in_one_launch_and_never_waits(models, name):
    def launches(depth, image_tokens):
        config = config_of(models(name))
        config["vision_config"]["depth"] = depth
        passes = {0: [[RowSize(prefix=200, suffixes=(20, 10), image_tokens=image_tokens)] * 2]}
        rehearsal = Rehearsal(config=config, ranks=2, rows_in_memory=4, passes=passes)
        job = RehearseJob(kind="rm", recipe=Recipe(), rehearsal=rehearsal, computation=proved(models(name)))
        return rehearse_rank(job, 0).launches

    without, shallow, deep = launches(2, 0), launches(2, 7), launches(5, 150)
    assert (shallow.attention, deep.attention) == (without.attention + 2, without.attention + 5)
    # The model's `forward` counts the images' tokens once.
    assert shallow.syncs == deep.syncs == without.syncs + 1


def test_rl_is_rehearsed_with_qwens_images(models):
    model = Companion(config=config_of(models("qwen2_5_vl")), computation=proved(models("qwen2_5_vl")))
    rows = [RowSize(prefix=30, suffixes=(5, 5), predicted=(5, 5), image_tokens=7)] * 2
    rl = RlRehearsal(prompts=rows, scorers=[model], critics=[])
    rehearsal = Rehearsal(config=model.config, ranks=2, rows_in_memory=4, passes={0: [rows]}, rl=rl)
    recipe = override_recipe(Recipe(), ["compute.gpus=2", "generation.responses=2", "generation.max_new_tokens=5"])
    usage = rehearse_rank(
        RehearseJob(kind="grpo", recipe=recipe, rehearsal=rehearsal, computation=model.computation), 0
    )
    assert all(usage.by_phase[each] > 0 for each in ("generating", "training the policy"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "parameters"),
    [
        (["rm", "--recipe", "qwen2.5-vl-7b"], 8_292_166_656 + 3584),
        (
            ["dpo", "--recipe", "qwen3-8b", "data.train=saferlhf-v/BeaverTails-V:train", "train.batch_rows=128"],
            8_190_735_360,
        ),
    ],
)
def test_the_large_recipes_have_the_published_sizes_and_fit_four_gpus(arguments, parameters):
    plan = json.loads(scorewright("plan", *arguments, "--rehearse", "--json").stdout)
    assert plan["trainable_parameters"] + plan["frozen_parameters"] == parameters
    assert (plan["stack"], plan["shares_prefix"]) == ("transformers-5", True)
    assert plan["rehearsed_gpu_bytes"] <= plan["gpu_bytes"] <= min(1.1 * plan["rehearsed_gpu_bytes"], 80e9)
