import json
import re

import pytest

from core.kinds import RM
from harness.launch.options import LaunchOptions
from harness.report.reporter import QuietReporter
from harness.run.new_request import make_request
from tests.support.calling import call_json
from tests.support.command import scorewright, write_lines
from tests.support.errors import assert_refused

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


def test_auto_takes_the_largest_micro_batch_that_fits_and_no_more_than_an_update():
    plan, _ = planned(*LLAVA, "compute.micro_batch_tokens=auto")
    tokens, most = plan["micro_batch_tokens"], 0.9 * plan["available"]["gpu_bytes"]
    larger, _ = planned(*LLAVA, f"compute.micro_batch_tokens={tokens + 512}", "compute.recompute_layers=0")
    assert tokens > 4608 and plan["recompute_layers"] == 0 and plan["gpu_bytes"] <= most < larger["gpu_bytes"]
    tight, _ = planned(*LLAVA, "compute.micro_batch_tokens=auto", "--gpus", 2)
    assert tight["micro_batch_tokens"] >= 4608 and tight["recompute_layers"] > 0 and tight["gpu_bytes"] <= most
    one_row, _ = planned(*LLAVA, "compute.micro_batch_tokens=auto", "train.batch_rows=4", "data.max_length=1000")
    assert 1000 < one_row["micro_batch_tokens"] <= 1536


@pytest.mark.parametrize("kind", ["rm", "dpo"])
def test_the_lora_recipe_fits_one_24_gb_gpu(kind):
    plan, _ = planned(kind, "--recipe", "llava-1.5-7b-lora", "--gpu-memory", 24)
    assert plan["gpu_bytes"] < 0.9 * 24 * 2**30
    assert plan["trainable_parameters"] == 32 * 16 * (4 * 2 * 4096 + 3 * (4096 + 11008)) + (4096 if kind == "rm" else 0)


@pytest.mark.parametrize(("host_gb", "can_offload"), [(512, True), (64, False)])
def test_one_80_gb_gpu_is_too_small_and_the_advice_holds(monkeypatch, host_gb, can_offload):
    monkeypatch.setattr("harness.estimates.fit.host_memory", lambda: host_gb * 10**9)
    plan = call_json("plan", *LLAVA, "--gpus", 1, "--runtime", "venv")
    problem = plan["problems"][0]
    assert not plan["fits"] and "too small" in problem["problem"]
    ways = problem["mend"].removeprefix("It would fit with: ").split("; or ")
    assert any("--gpus" in way for way in ways) and any("compute.offload=true" in way for way in ways) == can_offload
    for way in ways:
        change = way.partition(" (")[0].removesuffix(".").split()
        changed = call_json("plan", *LLAVA, "compute.gpus=1", *change, "--runtime", "venv")
        assert changed["gpu_bytes"] <= changed["available"]["gpu_bytes"]
        assert changed["host_bytes"] <= changed["available"]["host_bytes"]


def test_train_refuses_what_cannot_fit_before_it_fetches_anything(nvml, tmp_path):
    done = scorewright("train", *LLAVA, "--gpus", 1, "--json", cwd=tmp_path, env=nvml.has({}), expect=3)
    assert_refused(done, "gpu_too_small", "--gpus 2")
    assert not (tmp_path / "runs").exists()


@pytest.mark.slow
def test_a_row_too_long_for_the_gpu_is_named_before_one_is_taken(models, nvml, tmp_path):
    """The GPU is busy, so a run that got as far as reserving it would wait."""
    group = {"prompt": "Q", "responses": [f"{index} " + "猫" * 600 for index in range(16)], "scores": list(range(16))}
    data = write_lines(tmp_path / "rows.jsonl", [{"prompt": "Q", "responses": ["a", "b"], "scores": [1, 0]}, group])
    arguments = ["rm", f"model.source={models('llama')}", f"data.train={data}", "data.eval_fraction=0", "--gpus", 1]
    env = nvml.has({"total": 1960, "used": 500, "pid": 1})
    done = scorewright("train", *arguments, "compute.recompute_layers=0", "--wait", cwd=tmp_path, env=env, expect=3)
    assert re.search(r"The longest row \(rows.jsonl, row 2\) has 28,\d+ tokens", done.stderr), done.stderr


def test_an_offloaded_optimizer_gets_the_hosts_cores(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64))
    for offload, threads in ((False, 4), (True, 16)):
        request = make_request(RM, "llava-1.5-7b", [f"compute.offload={offload}"], LaunchOptions(), QuietReporter())
        assert request.recipe.compute.threads == threads


def test_the_7b_policy_is_planned_with_every_model():
    plan, text = planned("ppo", "--recipe", "llava-1.5-7b")
    assert plan["rl"]["scorer_parameters"] == [7_063_431_168] * 2 and "assumes a reward model" in text
    # 4 prompts on each rank, of 576 + 380 tokens, with 512 new ones; 32 layers of keys and values in bf16.
    assert plan["rl"]["kv_cache_bytes"] == 4 * (956 + 512) * 32 * 2 * 4096 * 2
    assert plan["checkpoint_bytes"] == 12 * (plan["trainable_parameters"] + 2 * 39_981_056)
    assert plan["gpu_bytes"] < plan["available"]["gpu_bytes"] and plan["host_bytes"] > 4 * 5 * 14e9
    time = plan["time"]
    assert time["seconds"] == plan["steps"] * time["step_seconds"] and "time" in plan["estimated"]
    assert f"{time['rl']['sampling_seconds']:.1f} s of sampling" in text and time["rl"]["sequences_at_once"] == 4
    resident, _ = planned("ppo", "--recipe", "llava-1.5-7b", "compute.frozen_on_host=false")
    assert resident["gpu_bytes"] > 6 * 14e9 + 20e9 and "compute.frozen_on_host=true" in resident["problems"][0]["mend"]


def test_sampling_takes_the_memory_that_is_free():
    arguments = (
        "grpo",
        "--recipe",
        "llava-1.5-7b-lora",
        "compute.frozen_on_host=true",
        "train.batch_rows=64",
        "--gpus",
        1,
    )
    small, large, ample = (planned(*arguments, "--gpu-memory", size)[0] for size in (40, 80, 400))
    assert [each["rl"]["merge_lora"] for each in (small, large, ample)] == [False, True, True]
    for plan in (small, large):
        spare, step = 0.9 * plan["available"]["gpu_bytes"] - plan["gpu_bytes"], 4096 * 32 * 2 * 4096 * 2
        assert 0 <= spare < step and plan["rl"]["kv_cache_bytes"] == plan["rl"]["cache_tokens"] // 4096 * step
    assert 0 <= ample["rl"]["cache_tokens"] - 64 * (956 + 8 * ample["rl"]["max_new_tokens"]) < 4096
    given, _ = planned(*arguments, "compute.cache_tokens=32768", "compute.merge_lora=false")
    assert (given["rl"]["cache_tokens"], given["rl"]["merge_lora"]) == (32768, False)


@pytest.mark.parametrize(("major", "precision"), [(7, "fp32"), (9, "bf16")])
def test_auto_precision_follows_the_gpu(nvml, major, precision):
    plan, text = planned(*LLAVA, "--gpus", 1, "train.precision=auto", env=nvml.has({"major": major}))
    assert plan["precision"] == precision and ("Using fp32" in text) == (precision == "fp32")
