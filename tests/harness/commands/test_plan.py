import json
import pkgutil
import re

import pytest
import torch
import transformers

from core.architectures.shape import shape_of
from core.recipe.schema import Recipe
from harness.console.reporter import QuietReporter
from harness.estimates.fit import Room, shortfalls
from harness.estimates.needs import Workload, activation_bytes_per_token
from harness.host.pins import built_in_manifests
from harness.launch.options import LaunchOptions
from harness.training.new_request import make_request
from tests.support.command import scorewright, write_lines
from tests.support.models import FAMILIES
from tests.trainer.models.test_families import load
from trainer.batching.packing import pack_rows
from trainer.models import families
from trainer.models.family import open_family
from trainer.models.loading import load_for_training

LLAVA = ["rm", "--recipe", "llava-1.5-7b"]


def planned(*arguments, **options):
    done = scorewright("plan", *arguments, "--json", **options)
    return json.loads(done.stdout), done.stderr


def test_the_7b_is_planned_offline():
    plan, text = planned(*LLAVA, "data.limit_train=29808")
    assert (plan["steps"], plan["trainable_parameters"], plan["checkpoint_bytes"]) == (
        5_589,
        6_628_589_568,
        79_543_074_816,
    )
    assert plan["trainable_parameters"] + plan["frozen_parameters"] == 7_063_431_168
    assert plan["disk_bytes"] == 3 * plan["checkpoint_bytes"] + plan["export_bytes"]
    assert [line.split(", ")[1] for line in text.splitlines() if "  on " in line] == ["too small"] + ["fits"] * 3


def test_only_as_many_layers_are_recomputed_as_memory_demands():
    plan, _ = planned(*LLAVA, "--gpus", 2)
    layers, most = plan["recompute_layers"], 0.9 * plan["available"]["gpu_bytes"]
    fewer, _ = planned(*LLAVA, "--gpus", 2, f"compute.recompute_layers={layers - 1}")
    assert 0 < layers < 32 and plan["gpu_bytes"] <= most < fewer["gpu_bytes"]
    assert plan["recompute_layers_by_count"]["4"] == 0


@pytest.mark.parametrize("kind", ["rm", "dpo"])
def test_the_lora_recipe_fits_one_24_gb_gpu(kind):
    plan, _ = planned(kind, "--recipe", "llava-1.5-7b-lora", "--gpu-memory", 24)
    assert plan["gpu_bytes"] < 0.9 * 24 * 2**30
    assert plan["trainable_parameters"] == 32 * 16 * (4 * 2 * 4096 + 3 * (4096 + 11008)) + (4096 if kind == "rm" else 0)


def test_one_80_gb_gpu_is_too_small_and_the_advice_holds():
    plan, _ = planned(*LLAVA, "--gpus", 1)
    problem = plan["problems"][0]
    assert not plan["fits"] and "too small" in problem["problem"]
    ways = problem["mend"].removeprefix("It would fit with: ").split("; or ")
    assert any("--gpus" in way for way in ways) and any("compute.offload=true" in way for way in ways)
    for way in ways:
        changed, _ = planned(*LLAVA, "compute.gpus=1", *way.partition(" (")[0].removesuffix(".").split())
        assert changed["gpu_bytes"] <= changed["available"]["gpu_bytes"]


def test_train_refuses_what_cannot_fit_before_it_fetches_anything(nvml, tmp_path):
    done = scorewright("train", *LLAVA, "--gpus", 1, cwd=tmp_path, env=nvml.has({}), expect=3)
    assert "too small" in done.stderr and "--gpus 2" in done.stderr
    assert not (tmp_path / "runs").exists()


def test_a_row_too_long_for_the_gpu_is_named_before_one_is_taken(models, nvml, tmp_path):
    """The GPU is busy, so a run that got as far as reserving it would wait."""
    group = {"prompt": "Q", "responses": [f"{index} " + "猫" * 600 for index in range(16)], "scores": list(range(16))}
    data = write_lines(tmp_path / "rows.jsonl", [{"prompt": "Q", "responses": ["a", "b"], "scores": [1, 0]}, group])
    arguments = ["rm", f"model.source={models('llama')}", f"data.train={data}", "data.eval_fraction=0", "--gpus", 1]
    env = nvml.has({"total": 1960, "used": 500, "pid": 1})
    done = scorewright("train", *arguments, "compute.recompute_layers=0", "--wait", cwd=tmp_path, env=env, expect=3)
    assert re.search(r"The longest row \(rows.jsonl, row 2\) has 28,\d+ tokens", done.stderr), done.stderr


def test_the_advice_for_a_long_row_holds():
    shape, room = (
        shape_of(built_in_manifests("models")["llava-1.5-7b"].facts["config"]),
        Room(85 * 10**9, 10**12, 10**12),
    )
    recipe, workload = Recipe().changed("compute", recompute_layers=0), Workload(16_000, 1_000)
    (problem,) = shortfalls(shape, recipe, 1, workload, room)
    assert "micro_batch_tokens" not in problem.hint
    longest = int(re.search(r"no row over ([\d,]+) tokens", problem.hint)[1].replace(",", ""))
    assert longest > 4608 and not shortfalls(shape, recipe, 1, Workload(longest, 1_000), room)


def test_an_offloaded_optimizer_gets_the_hosts_cores(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64))
    for offload, threads in ((False, 4), (True, 16)):
        request = make_request("rm", "llava-1.5-7b", [f"compute.offload={offload}"], LaunchOptions(), QuietReporter())
        assert request.recipe.compute.threads == threads


def test_every_family_is_tested():
    assert all(families.module_of(name, "") for name in FAMILIES)
    assert len(FAMILIES) == len(list(pkgutil.iter_modules(families.__path__)))


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize(("kind", "rank"), [("rm", None), ("sft", None), ("cm", 4), ("dpo", 2)])
def test_parameters_are_counted_as_transformers_and_peft_build_them(models, name, kind, rank):
    recipe = Recipe().changed("lora", rank=rank, alpha=8)
    shape = shape_of(json.loads((models(name) / "config.json").read_text()), kind, recipe.lora)
    family = open_family(models(name), recipe.model)
    network = load_for_training(family, kind, recipe, torch.device("cpu"))
    trained = [each for each in network.parameters() if each.requires_grad]
    assert shape.trainable == sum(each.numel() for each in trained)
    assert list(shape.matrices) == [each.numel() for each in trained if each.ndim > 1]
    assert shape.trainable + shape.frozen == sum(
        each.numel() for each in {*family.model.parameters(), network.head.weight}
    )


@pytest.mark.parametrize("name", built_in_manifests("models"))
def test_each_pins_shape_is_its_models(models, name):
    facts = built_in_manifests("models")[name].facts["config"]
    shape, config = shape_of(facts), transformers.AutoConfig.for_model(**facts)
    with torch.device("meta"):
        model = (transformers.AutoModelForVision2Seq if shape.frozen else transformers.AutoModel).from_config(config)
    assert shape.trainable + shape.frozen == model.num_parameters() + shape.width


@pytest.mark.parametrize("encoder", ["clip_vision_model", "siglip_vision_model"])
@pytest.mark.parametrize("strategy", ["default", "full"])
def test_an_image_has_as_many_tokens_as_transformers_gives_it(models, encoder, strategy):
    config = json.loads((models("llava") / "config.json").read_text()) | {"vision_feature_select_strategy": strategy}
    config["vision_config"]["model_type"] = encoder
    model = transformers.LlavaForConditionalGeneration(transformers.AutoConfig.for_model(**config))
    pixels = torch.zeros(1, 3, *[model.config.vision_config.image_size] * 2)
    assert shape_of(config).image_tokens == model.get_image_features(pixels, -1, strategy).shape[1]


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


def test_doctor_checks_each_part_and_fails_on_a_real_problem(nvml):
    findings = json.loads(scorewright("doctor", "--json", env=nvml.has({})).stdout)
    assert {each["check"]: each["state"] for each in findings} == {
        **dict.fromkeys(("driver", "venv", "disk", "pins"), "ok"),
        **dict.fromkeys(("engine", "toolkit", "image"), "note"),
    }
    assert "too old" in scorewright("doctor", env=nvml.has({}, driver="470.1"), expect=3).stdout
