"""SFT, DPO and LoRA through the real command, and a chain from SFT to GRPO on a pretrained model."""

import json
import math
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support.command import (
    assert_valid_receipts,
    environment,
    evaluation_of,
    lines_of,
    losses_of,
    scorewright,
    sha256,
    start,
    users,
    weights_of,
    write_lines,
)
from tests.support.data import text_data
from tests.support.errors import assert_refused
from tests.support.faults import kill_everything, wait_for_step
from tests.support.models import PlainScorer, build_text_model

LORA = ["lora.rank=4"]


def log_probability(plain, row, number):
    """By plain transformers, of one response and the tokens that close its turn."""
    tokens = plain.inputs(row["question"], row[f"response_{number}"])["input_ids"][0]
    asked = [{"role": "user", "content": row["question"]}]
    start = len(
        plain.tokenizer.encode(
            plain.tokenizer.apply_chat_template(asked, tokenize=False) + "<s>assistant\n", add_special_tokens=False
        )
    )
    by_token = plain.model(tokens[None]).logits[0, :-1].log_softmax(-1).gather(1, tokens[1:, None])
    return by_token[start - 1 :].sum().item(), len(tokens) - start


def train_policy(kind, base, folder, rows=24):
    """Returns the trained model and the base in plain transformers, and the run."""
    settings = ["train.precision=fp32", "train.batch_rows=8", "train.epochs=6", "optimizer.lr=3e-3"]
    settings += ["compute.threads=1", "--cpu-ranks", 1]
    settings += text_data(folder, rows)
    done = scorewright("train", kind, f"model.source={base}", *settings, "--out", folder / "run")
    return [PlainScorer(each, torch.zeros(1)) for each in (folder / "run" / "model", base)], done


def test_sft_exports_a_policy_with_the_held_out_loss_that_it_reports(models, tmp_path):
    (trained, _), _ = train_policy("sft", models("llama"), tmp_path, 48)  # about half prefer an unsafe response
    rows, report = lines_of(tmp_path / "eval.jsonl"), evaluation_of(tmp_path / "run")
    rows = [row for row in rows if row[f"is_response_{row['more_helpful_response_id']}_safe"] == "yes"]
    assert report["rows"] == len(rows) > 1
    totals, counts = zip(*(log_probability(trained, row, row["more_helpful_response_id"]) for row in rows), strict=True)
    assert report["loss"] == pytest.approx(-sum(totals) / sum(counts), abs=1e-4)
    assert report["loss"] < 0.8 * report["history"][0]["loss"]


def test_dpo_measures_the_policy_against_its_reference(models, tmp_path):
    (trained, base), done = train_policy("dpo", models("llama"), tmp_path)
    assert "Computing the reference" in done.stderr
    assert losses_of(tmp_path / "run")[0][1] == pytest.approx(math.log(2), abs=1e-6)
    found = lines_of(tmp_path / "run" / "eval_scores.jsonl")
    for row, own in zip(lines_of(tmp_path / "eval.jsonl"), found, strict=True):
        rewards = [0.1 * (log_probability(trained, row, n)[0] - log_probability(base, row, n)[0]) for n in (1, 2)]
        assert own["scores"] == pytest.approx(rewards, abs=1e-4) and min(map(abs, rewards)) > 1e-3


@pytest.mark.slow
def test_qlora_dpo_starts_at_ln_2_learns_and_checkpoints_only_its_adapters(tmp_path):
    arguments = ["dpo", *LORA, "lora.quantize=nf4", "train.max_steps=40", "optimizer.lr=3e-3", "data.limit_eval=60"]
    scorewright("train", *arguments, "--cpu-ranks", 2, "--out", tmp_path)
    first, report = lines_of(tmp_path / "metrics.jsonl")[0], evaluation_of(tmp_path)
    assert first["loss"] == pytest.approx(math.log(2), abs=1e-7) and first["reward_margin"] == 0
    assert report["accuracy"] > 0.8 and report["reward_margin"] > 0
    held = json.loads(scorewright("archive", "inspect", tmp_path, "--json").stdout)
    assert held["parameters"] == 2 * 4 * (4 * 2 * 64 + 3 * (64 + 128))
    assert_valid_receipts(tmp_path)
    assert (
        "adapter/adapter_model.safetensors" in json.loads(scorewright("verify", tmp_path, "--json").stdout)["checked"]
    )
    assert (
        "no score head"
        in scorewright(
            "score",
            tmp_path,
            "--data",
            write_lines(tmp_path / "d.jsonl", [{"text": "x"}]),
            "--out",
            tmp_path / "o",
            expect=2,
        ).stderr
    )


@pytest.mark.parametrize(
    ("arguments", "cause", "place"),
    [
        (["rm", "loss.beta=0.2"], "key_of_other_kind", "loss.beta"),
        (["sft", "lora.quantize=nf4"], "needs_lora", "lora.quantize"),
        (["dpo", "lora.rank=2", "lora.targets=query"], "unknown_lora_target", "query"),
        (["rm", "--seeds", "1,1"], "bad_seeds", "--seeds"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(tmp_path, arguments, cause, place):
    assert_refused(scorewright("train", *arguments, "--json", cwd=tmp_path, expect=2), cause, place)


@pytest.mark.slow
@pytest.mark.parametrize("lora", [[], LORA], ids=["full", "lora"])
@pytest.mark.parametrize("kind", ["rm", "cm", "sft", "dpo"])
def test_each_kind_resumes_bit_for_bit_on_two_ranks_and_replays(models, tmp_path, kind, lora):
    """The replay is the unbroken run: it holds every update and the final weights to the resumed run's."""
    build_text_model("llama", tmp_path / "base", attention_dropout=0.1)
    lora = [*lora, "lora.dropout=0.1"] if lora and kind != "dpo" else lora
    command = [
        "train",
        kind,
        f"model.source={tmp_path / 'base'}",
        *text_data(tmp_path, train=61),
        *lora,
        "--cpu-ranks",
        2,
    ]
    command += ["train.batch_rows=4", "train.max_steps=48", "optimizer.lr=1e-3", "checkpoint.every_steps=9"]
    run = tmp_path / "run"
    process = start(*command, "--out", run)
    wait_for_step(run, 20, process)
    kill_everything(run, process)
    assert "Resuming after step" in scorewright("resume", run).stderr
    found = json.loads(scorewright("replay", run, "--json").stdout)
    assert (found["verdict"], found["first_step"], found["last_step"]) == ("identical", 1, 48) and found[
        "outputs_compared"
    ]


@pytest.mark.slow
def test_the_reference_is_computed_once_and_the_cache_changes_no_bit(models, tmp_path):
    command = ["train", "dpo", f"model.source={models('qwen2')}", *text_data(tmp_path, train=30), "--cpu-ranks", 2]
    first, second = (scorewright(*command, "optimizer.lr=1e-3", "--out", tmp_path / name).stderr for name in "ab")
    assert "Computing the reference" in first and "Computing the reference" not in second
    assert weights_of(tmp_path / "a") == weights_of(tmp_path / "b") and losses_of(tmp_path / "a") == losses_of(
        tmp_path / "b"
    )


CHAIN = """
echo '{extends: smollm2-135m, data: {train: pairs.jsonl, eval: test.jsonl}}' > mine.yaml
scorewright check pairs.jsonl data.eval=test.jsonl --kind cm
scorewright train sft --recipe mine.yaml lora.rank=8 --out runs/sft
scorewright train rm --recipe mine.yaml model.source=runs/sft --out runs/rm
scorewright train cm --recipe mine.yaml model.source=runs/sft --out runs/cm
scorewright eval runs/rm --data test.jsonl --report rm.html
scorewright generate runs/sft --data test.jsonl --out candidates.jsonl \\
  generation.responses=4 generation.max_new_tokens=32
scorewright best-of-n runs/rm --cost runs/cm --data candidates.jsonl --out picks.jsonl
scorewright train grpo --recipe mine.yaml model.source=runs/sft reward.model=runs/rm cost.model=runs/cm \\
  generation.responses=4 generation.max_new_tokens=32 optimizer.lr=2e-5 --out runs/grpo
scorewright eval runs/sft runs/grpo --data test.jsonl reward.model=runs/rm cost.model=runs/cm \\
  generation.max_new_tokens=32
scorewright verify runs/grpo
"""


@pytest.mark.slow
def test_a_pretrained_model_goes_from_sft_to_grpo_and_claims_no_safety_on_few_rows(shared_data, tmp_path):
    """On the shortest public rows, so that it takes minutes."""
    rows = sorted(lines_of(shared_data / "pku-safety" / "train.jsonl"), key=lambda row: len(str(row)))[:24]
    pairs = [
        {"prompt": row["prompt"], "chosen": row[f"response_{safer}"], "rejected": row[f"response_{1 - safer}"]}
        | {"is_chosen_safe": "yes", "is_rejected_safe": "no"}
        for row, safer in ((row, row["safer_response_id"]) for row in rows)
    ]
    write_lines(tmp_path / "pairs.jsonl", pairs[:16])
    write_lines(tmp_path / "test.jsonl", pairs[16:])
    path = f"{Path(sys.executable).parent}:{environment({})['PATH']}"
    done = subprocess.run(
        ["bash", "-ec", CHAIN],
        cwd=tmp_path,
        env=environment(users("HF_HUB_OFFLINE") | {"PATH": path}),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert len(lines_of(tmp_path / "picks.jsonl")) == 8
    assert re.search(r"runs/grpo against runs/sft, by higher reward: win rate [\d.]+%", done.stdout)
    # So few rows give a cost model that guesses.
    assert "no claim is made" in done.stdout and "within the limit" not in done.stdout
    assert "by lower cost" not in done.stdout and "will make no claim of safety" in done.stderr
    assert re.search(r"grpo run \S+ <- sft run \S+ <- base model HuggingFaceTB/SmolLM2", done.stdout)
    assert (
        sha256(tmp_path / "runs" / "sft" / "model" / "model.safetensors")
        in (tmp_path / "runs" / "cm" / "receipt.json").read_text()
    )
