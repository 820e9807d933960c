"""Which stage `auto` takes, and what is advised when nothing fits."""

import json
import random
import re
from dataclasses import replace

import pytest

from core.architectures.shape import shape_of
from core.base.errors import NoResources
from core.kinds import GRPO, RM
from core.recipe.loading import override_recipe
from core.recipe.schema import Recipe
from harness.estimates import inference
from harness.estimates.fit import Capacity, resolve_auto, shortfalls
from harness.estimates.needs import Companions, Workload, estimate
from harness.launch.gpus import GpuRequirements
from tests.support.errors import refused

SIZES = {"7b": (4096, 11008, 32), "13b": (5120, 13824, 40), "34b": (7168, 20480, 60), "70b": (8192, 28672, 80)}
ROOM, ROWS = Capacity(85 * 10**9, 2 * 10**12, 10**14), Workload(2000, 800)


def shape(size, kind=RM, recipe=Recipe()):  # noqa: B008
    keys = dict(zip(("hidden_size", "intermediate_size", "num_hidden_layers"), SIZES[size], strict=True))
    return shape_of({"model_type": "llama", "num_key_value_heads": 8, **keys}, kind, recipe.lora)


def recipe_of(*keys):
    return override_recipe(Recipe(), keys)


@pytest.mark.parametrize(
    ("size", "keys", "stage"),
    [
        ("13b", ["compute.gpus=4"], 2),
        ("34b", ["compute.gpus=8"], 3),
        ("34b", ["compute.gpus=8", "lora.rank=16"], 2),
        ("70b", ["compute.gpus=8", "lora.rank=16"], 3),
        ("70b", ["compute.gpus=8", "lora.rank=16", "lora.quantize=nf4"], 2),
        ("70b", ["compute.gpus=1", "lora.rank=16"], 2),
        ("13b", ["compute.gpus=2", "compute.offload=true"], 2),
    ],
)
def test_auto_shards_only_where_whole_weights_do_not_fit(size, keys, stage):
    recipe = recipe_of(*keys)
    assert resolve_auto(shape(size, RM, recipe), recipe, 1, ROWS, ROOM).compute.zero_stage == stage


def test_auto_shards_frozen_models_that_the_host_has_no_room_to_park():
    recipe = recipe_of("compute.gpus=8", "compute.frozen_on_host=true")
    rows = Workload(600, 600, rl=Companions((shape("7b"),) * 2, ()))
    stages = [
        resolve_auto(shape("7b", GRPO), recipe, 1, rows, Capacity(ROOM.gpu_bytes, host, 0)).compute.zero_stage
        for host in (10**12, 10**11)
    ]
    assert stages == [2, 3]


@pytest.mark.parametrize("seed", range(12))
def test_each_way_that_is_advised_is_a_change_and_fits(seed):
    chance = random.Random(seed)
    keys = [f"compute.gpus={chance.choice([1, 2, 8])}", f"compute.zero_stage={chance.choice([2, 3, 'auto'])}"]
    keys += [f"compute.offload={chance.random() < 0.3}", f"compute.recompute_layers={chance.choice([0, 'auto'])}"]
    recipe, model = recipe_of(*keys), shape(chance.choice(["34b", "70b"]))
    room = Capacity(40 * 10**9, 10**13, 10**14)
    for problem in shortfalls(model, recipe, 1, ROWS, room):
        ways = re.fullmatch(r"It would fit with: (.*)\.", problem.hint)
        assert ways, problem.hint
        for way in ways[1].split("; or "):
            words, nodes = (
                way.partition(" (")[0].replace("--gpus ", "compute.gpus=").replace("--nodes ", "=").split(),
                1,
            )
            if words[-1].startswith("="):
                nodes = int(words.pop()[1:])
            for key, _, value in (word.partition("=") for word in words):
                assert json.dumps(recipe.by_key()[key]).strip('"') != value
            changed = resolve_auto(model, override_recipe(recipe, words), nodes, ROWS, room)
            assert estimate(model, changed, nodes, ROWS).gpu_bytes <= room.gpu_bytes


def test_a_policy_that_no_gpu_can_gather_is_said_to_be_the_cause():
    recipe = recipe_of("compute.gpus=8", "lora.rank=16")
    rows = Workload(600, 600, rl=Companions((shape("7b"),), ()))
    (problem,) = shortfalls(shape("70b", GRPO, recipe), recipe, 1, rows, ROOM)
    assert "gathers the whole policy" in problem.problem and not re.search("compute[.][a-z]|lora|--", problem.hint)


def test_a_policy_is_not_blamed_for_what_the_optimizers_state_takes():
    rows = Workload(600, 600, rl=Companions((shape("7b"),), ()))
    (problem,) = shortfalls(shape("13b", GRPO), recipe_of("compute.gpus=2"), 1, rows, ROOM)
    assert "policy" not in problem.problem


def test_more_nodes_are_advised_where_the_host_has_no_room_to_offload():
    room = Capacity(ROOM.gpu_bytes, 512 * 10**9, 10**14)
    (problem,) = shortfalls(shape("70b"), recipe_of("compute.gpus=8"), 1, ROWS, room)
    assert "--nodes 3" in problem.hint and "offload" not in problem.hint


def test_a_model_that_is_gathered_whole_is_still_read_a_layer_at_a_time():
    recipe, shared = recipe_of("compute.gpus=8", "compute.zero_stage=3"), shape("13b")
    hosts = [estimate(each, recipe, 1, ROWS).host_bytes for each in (shared, replace(shared, by_layer=()))]
    assert hosts[1] < 1.1 * hosts[0]


def test_the_host_must_have_room_to_prove_a_whole_export_with_experts():
    recipe, dense = recipe_of("compute.gpus=8", "compute.zero_stage=3", "lora.rank=16"), shape("70b")
    dense = replace(dense, trainable=10**8, frozen=dense.parameters)
    without, with_experts = (estimate(each, recipe, 1, ROWS) for each in (dense, replace(dense, has_experts=True)))
    assert without.host_bytes < 2 * dense.parameters < with_experts.host_bytes


def test_a_scorer_is_sharded_only_if_it_must_be_and_one_gpu_too_few_is_named(monkeypatch):
    monkeypatch.setattr(inference, "gpu_memory", lambda _: ROOM.gpu_bytes)

    def stage(sizes, gpus, at_once=True):
        models = [(shape(each), 2 * shape(each).parameters) for each in sizes]
        recipe = recipe_of(f"compute.gpus={gpus}")
        found = inference.resolve_stage(recipe, models, GpuRequirements(gpus), at_once=at_once, is_quantized=False)
        return found.compute.zero_stage

    assert [stage(["34b"], 2), stage(["70b"], 4), stage(["34b"] * 2, 4), stage(["34b"] * 2, 4, False)] == [2, 3, 3, 2]
    with refused("gpu_too_small", "--gpus 3", kind=NoResources):
        stage(["70b"], 1)
