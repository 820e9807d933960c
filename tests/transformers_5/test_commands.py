"""Whole commands on the transformers-5 stack."""

import json
import shutil

import pytest
from PIL import Image

from tests.support.adapters import save_adapter
from tests.support.command import (
    STORED,
    assert_valid_receipts,
    lines_of,
    losses_of,
    receipt_of,
    record_of,
    weights_of,
    write_lines,
)
from tests.support.data import graded_rows
from tests.support.errors import assert_refused
from tests.support.faults import kill_everything, wait_for_step
from tests.support.models import noise_image, scorer_from_card
from tests.transformers_5.commands import scorewright, start
from tests.transformers_5.plain import Plain
from tests.transformers_5.small_models import build_model

SMALL = ["train.batch_rows=3", "optimizer.lr=1e-3", "compute.micro_batch_tokens=200", "compute.bucket_elements=2000"]
SMALL += ["compute.gpus=0", "compute.cpu_ranks=2", "compute.threads=1"]


def data_in(folder, count, has_images):
    """Every third row has an image, so that a rank often has none."""
    for split, rows in (("train", graded_rows(count)), ("eval", graded_rows(4, seed=1))):
        for index, row in list(enumerate(rows))[::3] if has_images else ():
            row["image"] = f"{split}-{index}.png"
            noise_image(20 + 7 * (index % 9), 60 - 5 * (index % 7), index).save(folder / row["image"])
        write_lines(folder / f"{split}.jsonl", rows)
    return [f"data.train={folder / 'train.jsonl'}", f"data.eval={folder / 'eval.jsonl'}"]


def assert_the_export_gives_the_trainers_scores(run, folder):
    score, rows = scorer_from_card(run / "model"), lines_of(folder / "eval.jsonl")
    for row, recorded in zip(rows, lines_of(run / "eval_scores.jsonl"), strict=True):
        image = [Image.open(folder / row["image"])] if "image" in row else []
        found = [score(row["question"], row[f"response_{side}"], *image) for side in (1, 2)]
        assert found == pytest.approx(recorded["scores"], abs=1e-5)


def test_a_qwen_vl_trains_on_two_ranks_and_the_receipt_names_its_stack(models, tmp_path):
    run, data = tmp_path / "run", data_in(tmp_path, 12, has_images=True)
    source = f"model.source={models('qwen2_5_vl')}"
    said = scorewright(
        "train", "cm", source, *data, *SMALL, "train.precision=fp32", "train.epochs=1", "--out", run
    ).stderr
    assert "Using the transformers-5 stack, because qwen2_5_vl has the architecture qwen2_5_vl." in said
    recipe, record = receipt_of(run)["predicate"]["buildDefinition"]["externalParameters"]["recipe"], record_of(run)
    assert (recipe["model"]["stack"], record["shares_prefix"]) == ("transformers-5", True)
    assert record["legs"][0]["nodes"][0]["observed"][0]["packages"]["transformers"] == "5.27.1"
    assert record["data"]["train"]["tokens_computed"] < record["data"]["train"]["tokens_in_full_sequences"]
    assert_valid_receipts(run)
    assert_the_export_gives_the_trainers_scores(run, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kind", "settings"),
    [
        ("qwen2_5_vl", "rm", []),
        ("qwen3_moe", "dpo", []),
        ("qwen3_5", "cm", ["lora.rank=2", "lora.dropout=0.1"]),
        ("bert", "rm", ["compute.recompute_layers=1"]),
    ],
)
def test_a_killed_run_resumes_and_replays_to_the_same_bits(models, tmp_path, name, kind, settings):
    base = models(name) if name != "qwen3_moe" else build_model(name, tmp_path / "base", num_experts=64)
    data = data_in(tmp_path, 61, has_images=name in ("qwen2_5_vl", "qwen3_5"))  # the last batch leaves a rank idle
    command = ["train", kind, f"model.source={base}", *data, *SMALL, "checkpoint.every_steps=10", *settings, "--out"]
    unbroken, run = tmp_path / "unbroken", tmp_path / "run"
    said = scorewright(*command, unbroken).stderr
    assert ("no load-balancing loss" in said) == (name == "qwen3_moe")
    assert ("computed unshared" in said) == (name in ("qwen3_5", "bert")) != record_of(unbroken)["shares_prefix"]
    process = start(*command, run)
    wait_for_step(run, 23, process)
    kill_everything(run, process)
    assert not (run / "model").exists() and "Resuming after step" in scorewright("resume", run).stderr
    assert weights_of(run) == weights_of(unbroken) and losses_of(run) == losses_of(unbroken)
    assert scorewright("replay", run).stdout.startswith("identical")


@pytest.mark.slow
def test_an_ensemble_may_mix_stacks(models, tmp_path):
    run, old, data = tmp_path / "run", tmp_path / "old", data_in(tmp_path, 6, has_images=False)
    for out, source in ((run, models("gemma2")), (old, STORED / "base")):
        scorewright(
            "train",
            "rm",
            f"model.source={source}",
            *data,
            *SMALL,
            "train.epochs=1",
            "train.precision=fp32",
            "lora.rank=2",
            "--out",
            out,
        )

    def scores(*scorers):
        out = tmp_path / f"{len(scorers)}-{scorers[0].name}.jsonl"
        said = scorewright("score", *scorers, "--data", tmp_path / "eval.jsonl", "--out", out).stderr
        return [each for row in lines_of(out) for each in row["scores"]], said

    (one, _), (other, _), (both, said) = scores(run), scores(old), scores(run, old)
    assert both == pytest.approx([(a + b) / 2 for a, b in zip(one, other, strict=True)], abs=1e-4)
    assert f"so it also runs {old}" in said
    assert scores(run / "adapter", f"model.base={models('gemma2')}")[0] == pytest.approx(one, abs=1e-4)


@pytest.mark.slow
def test_an_export_scores_under_a_cap_that_it_was_not_trained_with(models, tmp_path):
    run, data = tmp_path / "run", data_in(tmp_path, 3, has_images=True)
    scorewright("train", "rm", f"model.source={models('llava_next')}", *data, *SMALL, "train.epochs=1", "--out", run)
    scorewright(
        "score", run, "model.max_image_tokens=36", "--data", tmp_path / "eval.jsonl", "--out", tmp_path / "out.jsonl"
    )
    assert all(None not in row["scores"] for row in lines_of(tmp_path / "out.jsonl"))


@pytest.mark.slow
def test_a_run_from_an_adapter_verifies_bundles_and_replays(models, tmp_path):
    base, run = shutil.copytree(models("qwen3"), tmp_path / "base"), tmp_path / "run"
    save_adapter(Plain(base).model, tmp_path / "adapter", "CAUSAL_LM")
    data = data_in(tmp_path, 6, has_images=False)
    scorewright("train", "dpo", f"model.source={tmp_path / 'adapter'}", *data, *SMALL, "train.epochs=1", "--out", run)
    assert json.loads(scorewright("verify", run, "--json").stdout)["unchecked"] == {}
    scorewright("bundle", run, "--out", tmp_path / "bundle", "--without", "packages")
    base = base.rename(tmp_path / "moved")
    assert_refused(scorewright("replay", run, "--json", expect=2), "missing_base", "model.base=")
    assert scorewright("replay", run, f"model.base={base}").stdout.startswith("identical")
    shutil.rmtree(base)
    assert scorewright("replay", tmp_path / "bundle").stdout.startswith("identical")


@pytest.mark.slow
def test_ppo_on_a_qwen_vl_is_planned_trained_replayed_and_evaluated(models, tmp_path):
    run, data = tmp_path / "run", data_in(tmp_path, 12, has_images=True)
    scorewright(
        "train",
        "rm",
        f"model.source={models('qwen2_5_vl')}",
        *data,
        *SMALL,
        "train.max_steps=1",
        "--out",
        tmp_path / "rm",
    )
    scorers = [f"reward.model={tmp_path / 'rm'}", "generation.max_new_tokens=6"]
    keys = [
        "ppo",
        f"model.source={models('qwen2_5_vl')}",
        *scorers,
        *data,
        *SMALL,
        "train.max_steps=3",
        "generation.responses=2",
    ]
    plan = json.loads(scorewright("plan", *keys, "--rehearse", "--json").stdout)
    assert plan["rehearsal"]["by_phase"].keys() == {"generating", "scoring", "training the policy", "training a critic"}
    assert "The reward critic starts from rm." in scorewright("train", *keys, "--out", run).stderr
    assert record_of(run)["scorers"][0]["parent"]["invocation"] in (tmp_path / "rm" / "receipt.json").read_text()
    assert scorewright("replay", run, "--scratch", tmp_path).stdout.startswith("identical")
    arguments = [
        "--data",
        tmp_path / "eval.jsonl",
        "--report",
        tmp_path / "page.html",
        "--precision",
        "bf16",
        "--seed",
        42,
    ]
    found = json.loads(scorewright("eval", run, *scorers, *arguments, "--json").stdout)
    assert found["reward"] == pytest.approx(record_of(run)["metrics"]["reward"], abs=0.05)
