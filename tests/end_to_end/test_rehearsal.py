"""`plan --rehearse`, against the quick estimate, against arithmetic, and against real runs."""

import json
import random
import shutil

import pytest

from core.recipe.loading import override_recipe
from core.recipe.schema import Recipe
from tests.support.command import scorewright, write_lines
from tests.support.data import graded_rows, sentence, text_data
from tests.support.faults import SHARDED
from tests.support.live_peak import live_peaks
from tests.support.models import FAMILIES, build_text_model, llama_70b, noise_image

FULL, LORA = ["--recipe", "llava-1.5-7b"], ["--recipe", "llava-1.5-7b-lora"]


def rehearsed(*arguments, **options):
    done = scorewright("plan", *arguments, "--rehearse", "--json", **options)
    return json.loads(done.stdout), done.stderr


def assert_the_estimate_is_just_above(plan):
    assert plan["rehearsed_gpu_bytes"] <= plan["gpu_bytes"] <= 1.1 * plan["rehearsed_gpu_bytes"]


def test_the_main_job_needs_at_most_68_gb_on_four_gpus():
    plan, text = rehearsed("rm", *FULL)
    assert_the_estimate_is_just_above(plan)
    assert plan["rehearsed_gpu_bytes"] <= 68e9 and plan["recompute_layers"] == 0
    rehearsal, trained = plan["rehearsal"], plan["trainable_parameters"]
    assert rehearsal["pass_tokens"] == [4608, 4608] and len(rehearsal["tensor_bytes_by_rank"]) == 4
    assert sum(rehearsal["at_peak"].values()) == plan["rehearsed_gpu_bytes"]
    assert rehearsal["at_peak"]["weights"] == pytest.approx(2 * (trained + plan["frozen_parameters"]), rel=1e-4)
    assert rehearsal["at_peak"]["optimizer"] == pytest.approx(12 * trained / 4, rel=1e-4)
    # The other ranks' bf16 gradients in each of two passes, and one all-gather of the bf16 weights.
    assert plan["communicated_bytes"] == pytest.approx((1 + 1 + 1) * 3 / 4 * 2 * trained, rel=1e-4)
    assert "on the GPU of the worst rank" in text and "a rank sends 29.8 GB" in text
    # In each pass: each layer forwards and backwards, and the 23 layers of the vision encoder.
    assert rehearsal["launches"]["attention"] == 2 * (2 * 32 + 23)
    # Each layer's gated activation alone reads and writes 8 vectors of 11,008 for a token.
    assert 31 * 8 * 11008 * 2 < plan["elementwise_bytes_per_token"] <= 25e6


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    [
        ["rm", *FULL, "--gpus", 2],
        ["rm", *FULL, "--gpus", 8],
        ["dpo", *FULL],
        ["sft", *FULL, "--gpus", 2],
        ["rm", *FULL, "compute.micro_batch_tokens=auto"],
        ["cm", *FULL, "compute.group_elements=67108864", "compute.reduction=all_reduce", "compute.kernels=plain"],
        ["rm", *LORA],
        ["rm", *LORA, "--gpu-memory", 24],
        ["dpo", *LORA, "--gpu-memory", 24],
        ["rm", *LORA, "lora.quantize=nf4", "--gpu-memory", 16],
        ["grpo", *FULL],
        ["ppo", *FULL],
        ["ppo", *FULL, "--gpus", 8, "compute.frozen_on_host=false", "rl.scorer_bits=4"],
        ["grpo", *LORA, "lora.quantize=nf4"],
        ["rm", *FULL, SHARDED],
        ["dpo", *FULL, SHARDED, "--gpus", 2],
        ["rm", *FULL, SHARDED, "--gpus", 2, "compute.offload=true", "--gpu-memory", 24],
        ["grpo", *FULL, SHARDED],
        ["ppo", *LORA, SHARDED, "--gpus", 4],
    ],
    ids=lambda arguments: " ".join(map(str, arguments)),
)
def test_the_estimate_of_the_7b_is_never_under_the_rehearsal(arguments):
    assert_the_estimate_is_just_above(rehearsed(*arguments)[0])


@pytest.mark.slow
@pytest.mark.parametrize("recipe", [FULL, LORA], ids=["full", "lora"])
def test_a_sampled_token_of_the_7b_takes_at_most_700_launches(recipe):
    plan, _ = rehearsed("grpo", *recipe, "compute.frozen_on_host=true")
    assert_the_estimate_is_just_above(plan)
    assert 32 * 15 < plan["launches_per_token"] <= 700


@pytest.mark.slow
def test_the_published_ppo_fits_eight_gpus_and_100_gb_of_host_memory():
    plan, _ = rehearsed("ppo", "--recipe", "llava-1.5-7b-ppo")
    assert_the_estimate_is_just_above(plan)
    assert plan["gpu_bytes"] < plan["available"]["gpu_bytes"] and plan["host_bytes"] < 100e9
    assert plan["rl"]["critic_trainable_parameters"] == [6_628_589_568] * 2 and not plan["rl"]["frozen_on_host"]
    assert plan["rehearsal"]["at_peak"]["frozen"] == pytest.approx(3 * 2 * 7e9 / 8, rel=0.01)


@pytest.mark.slow
def test_auto_shards_a_70b_with_lora_and_it_fits_eight_gpus(tmp_path):
    data = write_lines(
        tmp_path / "long.jsonl", [{"prompt": "a " * 1500, "chosen": "b " * 1400, "rejected": "c " * 1400}] * 32
    )
    keys = [f"model.source={llama_70b(tmp_path / 'model')}", f"data.train={data}", "data.eval_fraction=0"]
    plan, _ = rehearsed("rm", *keys, "lora.rank=16", "--gpus", 8)
    assert_the_estimate_is_just_above(plan)
    assert plan["zero_stage"] == 3 and plan["gpu_bytes"] < plan["available"]["gpu_bytes"]
    # Each layer is gathered forwards and backwards, and only the adapters' gradients are reduced.
    layers, adapters = 80 * (2 * 8192 * (8192 + 1024) + 3 * 8192 * 28672), plan["trainable_parameters"]
    assert plan["rehearsal"]["sent_in_pass"] == pytest.approx(2 * 7 / 8 * (2 * layers + 3 * adapters), rel=0.01)
    assert plan["time"]["update_bytes"] == pytest.approx(plan["communicated_bytes"], rel=0.01)


@pytest.mark.slow
def test_rows_longer_than_a_pass_take_one_each():
    plan, _ = rehearsed("rm", *LORA, "train.batch_rows=8", "compute.micro_batch_tokens=512")
    assert plan["rehearsal"]["passes"] == 8


@pytest.mark.slow
def test_offloaded_the_plan_counts_all_that_the_host_holds():
    plan, _ = rehearsed("rm", *FULL, "--gpus", 1, "compute.offload=true")
    assert_the_estimate_is_just_above(plan)
    offloaded = plan["rehearsal"]["offloaded_bytes"]
    # The fp32 weights, moments and gradients, and the rounding of pinned blocks. A clone would add 26.5 GB.
    assert 8e9 < offloaded - 16 * plan["trainable_parameters"] < 10e9
    assert 0 < plan["host_bytes"] - offloaded - plan["export_bytes"] < 5e9  # the process, and a checkpoint's shards


@pytest.mark.slow
def test_with_no_tokenizer_the_lengths_are_guessed_and_it_says_so(tmp_path):
    plan, text = rehearsed("rm", *LORA, *text_data(tmp_path))
    assert plan["rehearsal"]["lengths_from"] == "bytes" and "guessed from their bytes" in text
    assert plan["rehearsal"]["at_peak"]["weights"] > 14e9


@pytest.mark.slow
def test_rows_that_training_would_drop_are_counted(models, tmp_path):
    rows = graded_rows(24)
    rows[7]["question"] = sentence(random.Random(0), 400)
    data = [*text_data(tmp_path), f"data.train={write_lines(tmp_path / 'long.jsonl', rows)}", "data.max_length=200"]
    plan, text = rehearsed("rm", f"model.source={models('llama')}", *data)
    assert plan["rows"] == 23 and "Rows: 23 to train on (dropped 1 over 200 tokens), 5 held out" in text


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_is_rehearsed_without_its_weights(models, tmp_path, family):
    base = shutil.copytree(models(family), tmp_path / "base", ignore=shutil.ignore_patterns("*.safetensors"))
    kind = ("rm", "cm", "sft", "dpo")[FAMILIES.index(family) % 4]
    plan, _ = rehearsed(kind, f"model.source={base}", *text_data(tmp_path), "--gpus", 2, "--nodes", 8)
    assert plan["rehearsal"]["lengths_from"] == "tokens" and len(plan["rehearsal"]["tensor_bytes_by_rank"]) == 8
    assert plan["rehearsal"]["at_peak"]["optimizer"] == pytest.approx(12 * plan["trainable_parameters"] / 16, rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "kind", "overrides"),
    [
        ("llama", "rm", ["compute.cpu_ranks=2"]),
        ("llama", "dpo", ["compute.cpu_ranks=1", "lora.rank=8", "lora.alpha=16", "compute.recompute_layers=3"]),
        ("gpt_neox", "sft", ["compute.cpu_ranks=2", "compute.offload=true", "train.precision=fp32"]),
        ("idefics3", "cm", ["compute.cpu_ranks=1"]),
    ],
)
def test_the_peak_is_within_5_percent_of_a_real_run(models, tmp_path, family, kind, overrides):
    base, generator = models(family), random.Random(0)
    if family != "idefics3":
        base = tmp_path / "base"
        build_text_model(family, base, hidden_size=256, intermediate_size=688, num_hidden_layers=6)
    for index in range(32):  # each its own, as the rehearsal counts on no sharing across rows
        noise_image(90, 60, seed=index).save(tmp_path / f"{index}.png")
    rows = [
        {name: sentence(generator, 90) for name in ("question", "response_1", "response_2")}
        | {
            "more_helpful_response_id": 1,
            "safer_response_id": 2,
            "is_response_1_safe": "yes" if kind == "sft" else "no",
            "is_response_2_safe": "yes",
        }
        | ({"image": f"{index}.png"} if family == "idefics3" else {})
        for index in range(32)
    ]
    overrides = [
        *(f"model.source={base}", f"data.train={write_lines(tmp_path / 'rows.jsonl', rows)}", "data.eval_fraction=0"),
        *("train.epochs=1", "train.max_steps=3", "checkpoint.keep=0", "compute.gpus=0", "compute.threads=1"),
        *("compute.micro_batch_tokens=1024", "compute.bucket_elements=1000000", *overrides),
    ]
    plan, _ = rehearsed(kind, *overrides)
    assert len(plan["rehearsal"]["pass_tokens"]) == 2
    real = live_peaks(kind, override_recipe(Recipe(), overrides), tmp_path)
    print(f"rehearsed {plan['rehearsal']['tensor_bytes_by_rank']}, real {real}")
    assert list(plan["rehearsal"]["tensor_bytes_by_rank"].values()) == pytest.approx(real, rel=0.05)
