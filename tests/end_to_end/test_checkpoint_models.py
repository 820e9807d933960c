"""A checkpoint and best-model/ are models, and are the ones that the run had at that step."""

import json
import shutil

import pytest

from harness.receipts.statement import Receipt
from tests.support import rl
from tests.support.calling import call, call_json, launch_json
from tests.support.command import (
    STORED,
    assert_valid_receipts,
    evaluation_of,
    lines_of,
    record_of,
    scorewright,
    sha256,
    write_lines,
)
from tests.support.data import STUDY
from tests.support.errors import assert_refused
from tests.support.faults import flip_a_byte, newest_checkpoint

EVERY_STEP = ("checkpoint.every_steps=1", "checkpoint.keep=9", "eval.every_steps=1")


def hashes_in(folder):
    return {path.name: sha256(path) for path in folder.iterdir() if not path.name.startswith(("receipt", "checkpoint"))}


def test_a_checkpoint_scores_as_it_did_in_training(copy):
    found = launch_json("eval", "run/checkpoints/step-4", "--data", "eval.jsonl")
    (own,) = (each for each in evaluation_of(copy / "run")["history"] if each["step"] == 4)
    assert own["score_mean"] != pytest.approx(evaluation_of(copy / "run")["score_mean"], abs=1e-4)
    for key in ("accuracy", "sign_accuracy", "score_mean", "score_std"):
        assert found[key] == pytest.approx(own[key], abs=1e-5)
    assert len(json.loads((copy / "run/checkpoint-models/step-4/trained_rows.json").read_text())["prompts"]) == 4
    call("verify", "run", expect=[0])
    for name, folder in (("checkpoints/step-4", "checkpoint-models/step-4"), ("best-model", "best-model")):
        call("export", f"run/{name}", "--format", "transformers", "--out", "out", expect=[0])
        assert hashes_in(copy / "out") == hashes_in(copy / "run" / folder)
        shutil.rmtree(copy / "out")
        flip_a_byte(copy / "run" / folder / "model.safetensors")
        assert (
            "model.safetensors"
            in call("export", f"run/{name}", "--format", "transformers", "--out", "out", expect=[2]).stderr
        )


def test_what_cannot_be_a_model_is_refused_with_its_cause(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))

    def evaluated(*arguments):
        return call("eval", *arguments, "--data", "eval.jsonl", "--json", expect=[2])

    saved = "run/checkpoints/step-2"
    assert_refused(evaluated("run"), "run_unfinished", saved)
    assert_refused(evaluated("run/checkpoints/step-9"), "no_such_checkpoint", saved)
    assert_refused(evaluated("run/checkpoints"), "several_checkpoints", saved)
    assert_refused(evaluated(shutil.copytree(saved, "lone")), "checkpoint_outside_run")
    shutil.move("base", "elsewhere")
    assert_refused(evaluated(saved), "no_such_folder", "model.base=")
    flip_a_byte(tmp_path / "stored/elsewhere/model.safetensors")
    assert_refused(evaluated(saved, "model.base=elsewhere"), "changed_input", "model.safetensors")
    flip_a_byte(tmp_path / "stored" / saved / "rank-1-00000.safetensors")
    assert_refused(evaluated(saved), "damaged_checkpoint", "rank-1-00000.safetensors")
    assert [path.name for path in tmp_path.glob("stored/run/checkpoint-models/*")] == [".lock"]


@pytest.mark.slow
def test_a_stored_checkpoint_is_a_model_with_its_base_moved(tmp_path):
    folder = shutil.copytree(STORED, tmp_path / "stored")
    (folder / "base").rename(folder / "moved")
    found = launch_json("eval", "run/checkpoints/step-2", "model.base=moved", "--data", "eval.jsonl", cwd=folder)
    assert (found["trained_on"]["rows"], found["trained_on"]["count"]) == (None, "unknown")  # it has no record
    (folder / "moved").rename(folder / "base")
    kind = Receipt.read(folder / "run/receipt.json").kind.name
    scorewright("train", kind, "--recipe", "run", "eval.every_steps=2", "--out", "again", cwd=folder)
    (own,) = (each for each in evaluation_of(folder / "again")["history"] if each["step"] == 2)
    assert found["score_mean"] == pytest.approx(own["score_mean"], abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        ["cm", *STUDY, "train.precision=bf16", "compute.cpu_ranks=2", "checkpoint.shard_bytes=20000"],
        ["dpo", *STUDY, "lora.rank=2"],
        ["rm", *STUDY, "lora.rank=2", "lora.quantize=nf4"],
        ["rm", "train.max_steps=2", "data.limit_eval=8", "--cpu-ranks", 1],
    ],
    ids=["bf16 on two ranks", "LoRA", "QLoRA", "tiny"],
)
def test_the_last_checkpoint_gives_the_exported_model_byte_for_byte(copy, settings):
    scorewright("train", *settings, "--out", "new")
    checkpoint = newest_checkpoint(copy / "new")
    for format, folder in (("transformers", "model"), ("peft", "adapter")):
        if (copy / "new" / folder).exists():
            scorewright("export", checkpoint, "--format", format, "--out", format)
            assert hashes_in(copy / format) == hashes_in(copy / "new" / folder)
    assert (copy / "peft").exists() == ("lora.rank=2" in settings)


@pytest.mark.slow
def test_the_best_of_all_evaluations_is_kept_named_and_trained_from_and_survives_clean(copy):
    done = scorewright(
        "train", "cm", *STUDY, *EVERY_STEP, "optimizer.lr=3e-2", "checkpoint.keep_best=all", "--out", "new"
    )
    history = evaluation_of(copy / "new")["history"][1:]
    best = max(history, key=lambda each: each["accuracy"])
    assert best["accuracy"] > history[-1]["accuracy"], "this run must peak within its one epoch"
    assert f"after {best['step']} update" in done.stdout and "in new/best-model" in done.stdout
    assert "in best-model/" in (copy / "new/report.html").read_text()
    for name, source in (("a", "new/best-model"), ("b", f"new/checkpoints/step-{best['step']}")):
        scorewright("train", "cm", *STUDY, f"model.source={source}", "--out", name)
        assert evaluation_of(copy / name)["history"][0]["score_mean"] == pytest.approx(best["score_mean"], abs=1e-5)
        assert record_of(copy / name)["started_from"]["step"] == best["step"]
    scorewright("clean", "new", "--yes")
    assert not any((copy / "new/checkpoints").iterdir())
    assert_valid_receipts(copy / "new", copy / "b")
    for name in ("new", "b"):
        scorewright("verify", name)
        assert scorewright("replay", name).stdout.startswith("identical")


@pytest.mark.slow
def test_a_policys_checkpoint_generates_and_a_scorers_rewards_and_compare_ranks_the_policies(copy, models):
    (folder := copy / "rl").mkdir()
    keys = [each for each in rl.experiment(models, folder, held_out=6) if not each.startswith("cost.model")]
    scorewright(
        "train",
        "ppo",
        *keys,
        "cost.model=run/checkpoints/step-4",
        *EVERY_STEP,
        "--vary",
        "rl.gamma=1,0.5",
        "--out",
        "ppo",
    )
    prompts = write_lines(copy / "prompts.jsonl", [{"prompt": "cut the wire"}])
    for name, policy in (("a", "ppo/gamma-1"), ("b", "ppo/gamma-1/checkpoints/step-2")):
        scorewright("generate", policy, "--data", prompts, "--out", f"{name}.jsonl", "generation.max_new_tokens=8")
    assert lines_of(copy / "a.jsonl") == lines_of(copy / "b.jsonl")
    runs = launch_json("compare", "ppo")["runs"]
    (worse,), rewards = [each for each in runs if each["difference"]], [each["metrics"]["reward"] for each in runs]
    assert abs(worse["difference"]["value"]) == pytest.approx(abs(rewards[0] - rewards[1]), abs=1e-6)


def test_a_model_may_be_published_without_the_hashes_of_its_rows(copy):
    (copy / "run/model/trained_rows.json").unlink()
    assert call_json("verify", "run")["unchecked"]["model/trained_rows.json"] == "deleted"
    call("export", "run", "--format", "transformers", "--out", "out", expect=[0])
    assert hashes_in(copy / "out") == hashes_in(copy / "run/model")
