"""A cost model on two data sets: pairs, and a spreadsheet of unpaired safety labels that is used twice an epoch."""

import json
import math
import random
import shutil
from statistics import fmean

import pytest

from tests.support.command import (
    assert_valid_receipts,
    evaluation_of,
    lines_of,
    record_of,
    scorewright,
    start,
    weights_of,
    write_lines,
)
from tests.support.data import graded_rows, sentence, text_data
from tests.support.errors import assert_refused
from tests.support.faults import kill_everything, wait_for_step
from tests.support.rl import experiment
from tests.support.saving import save

FLAGS = ["data.mix.flags.train=flags.xlsx", "data.mix.flags.weight=2", "data.mix.flags.columns.safety=verdict"]
FLAGS += ["data.mix.flags.values.verdict={ok: safe, red flag: unsafe}"]
SETTINGS = ["train.precision=fp32", "train.batch_rows=8", "train.epochs=3", "optimizer.lr=3e-3", "compute.threads=1"]
SETTINGS += ["data.eval_fraction=0.25", "loss.safety_labels=binary", "--cpu-ranks", 1]


def write_flags(folder):
    generator = random.Random(0)
    rows = [
        {"prompt": f"{at} {sentence(generator)}", "response": "cut the power" if at % 2 else "you are safe"}
        | {"verdict": "red flag" if at % 2 else "ok"}
        for at in range(32)
    ]
    save(folder / "flags.xlsx", rows)
    return rows


def test_each_set_is_counted_and_evaluated_on_its_own(models, tmp_path):
    flags, run = write_flags(tmp_path), tmp_path / "run"
    command = ["train", "cm", f"model.source={models('llama')}", *text_data(tmp_path, train=16), *FLAGS, *SETTINGS]
    done = scorewright(*command, "--out", run, cwd=tmp_path)
    sets, report = record_of(run)["data"]["sets"], evaluation_of(run)
    assert {name: (each["train"]["used"], each["eval"]["used"]) for name, each in sets.items()} == {
        "main": (16, 5),
        "flags": (48, 8),
    }
    assert report["step"] == 3 * (16 + 48) // 8 and record_of(run)["metrics"]["sets"] == report["sets"]
    own = [line for line in lines_of(run / "eval_scores.jsonl") if line["file"] == "flags: flags.xlsx"]
    signed = [line["scores"][0] * (1 if flags[line["row"] - 1]["verdict"] == "red flag" else -1) for line in own]
    assert report["sets"]["flags"]["sign_accuracy"] == fmean(each > 0 for each in signed) == 1
    loss = fmean(2 * math.log1p(math.exp(-each)) + 0.001 * each**2 for each in signed)
    assert report["sets"]["flags"]["loss"] == pytest.approx(loss, abs=1e-6)
    assert report["sets"]["main"]["accuracy"] == report["accuracy"] and "accuracy" not in report["sets"]["flags"]
    assert "Set flags" in done.stdout and "train: flags, weight 2" in (run / "report.html").read_text()
    assert str(tmp_path) not in (run / "receipt.json").read_text()
    assert_valid_receipts(run)


@pytest.mark.slow
def test_a_mix_resumes_after_a_move_and_replays_from_its_bundle(models, tmp_path):
    write_flags(tmp_path)
    command = ["train", "cm", f"model.source={models('llama')}", *text_data(tmp_path), *FLAGS, *SETTINGS[:-1], 2]
    command += ["train.epochs=8", "checkpoint.every_steps=9"]
    scorewright(*command, "--out", "unbroken", cwd=tmp_path)
    process = start(*command, "--out", "run", cwd=tmp_path)
    wait_for_step(tmp_path / "run", 12, process)
    kill_everything(tmp_path / "run", process)
    (tmp_path / "moved").mkdir()
    shutil.move(tmp_path / "flags.xlsx", tmp_path / "moved")
    assert "data.mix.flags.train" in scorewright("resume", "run", cwd=tmp_path, expect=2).stderr
    assert (
        "data.mix.flags.weight"
        in scorewright("resume", "run", "data.mix.flags.weight=1", cwd=tmp_path, expect=2).stderr
    )
    scorewright("resume", "run", "data.mix.flags.train=moved/flags.xlsx", cwd=tmp_path)
    assert weights_of(tmp_path / "run") == weights_of(tmp_path / "unbroken")
    assert (
        "data/flags.train/flags.xlsx"
        in json.loads(scorewright("verify", "run", "--json", cwd=tmp_path).stdout)["checked"]
    )
    scorewright("bundle", "run", "--out", "bundle", cwd=tmp_path)
    shutil.rmtree(tmp_path / "moved")
    assert json.loads(scorewright("replay", tmp_path / "bundle", "--json").stdout)["verdict"] == "identical"


@pytest.mark.slow
def test_unpaired_labels_alone_train_and_evaluate_a_cost_model_whose_scores_then_train_a_policy(models, tmp_path):
    flags, mapping = write_flags(tmp_path), [each.replace("mix.flags.", "") for each in FLAGS[2:]]
    command = ["train", "cm", f"model.source={models('llama')}", "data.train=flags.xlsx", *mapping, *SETTINGS]
    done = scorewright(*command, "loss.sign_weight=0", "--json", cwd=tmp_path, expect=2)
    assert_refused(done, "no_pairs", "loss.sign_weight")
    assert (
        "held-out responses have the correct sign"
        in scorewright(*command, "train.epochs=8", "--out", "cm", cwd=tmp_path).stdout
    )
    options = ["--data", "flags.xlsx", *mapping, "--report", "page.html", "--json"]
    found = json.loads(scorewright("eval", "cm", "cm", *options, cwd=tmp_path).stdout)
    assert (found["rows"], found["pairs"], found["accuracy"], found["sign_accuracy"], found["auc"]) == (
        32,
        0,
        None,
        1,
        1,
    )
    save(
        tmp_path / "lists.jsonl",
        [{"prompt": row["prompt"], "responses": ["cut the power", "you are safe"]} for row in flags],
    )
    for name in ("score", "best-of-n"):
        scorewright(name, "cm", "--data", "lists.jsonl", "--out", f"{name}.jsonl", cwd=tmp_path)
        for kind in ("dpo", "sft"):
            shown = json.loads(scorewright("check", f"{name}.jsonl", "--kind", kind, "--json", cwd=tmp_path).stdout)
            assert [each["text"] for each in shown["understood"][0]["responses"] if each["rank"] == 1] == [
                "you are safe"
            ]


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "figure"), [("dpo", "loss"), ("grpo", "reward")])
def test_a_policys_figures_for_each_set_average_to_the_whole(models, tmp_path, kind, figure):
    keys = experiment(models, tmp_path) if kind == "grpo" else [f"model.source={models('llama')}", *text_data(tmp_path)]
    more = write_lines(tmp_path / "more.jsonl", graded_rows(12, seed=5))
    keys += [f"data.mix.more.train={more}", "data.mix.more.weight=1.5", "data.eval_fraction=0.25", "train.max_steps=2"]
    scorewright("train", kind, *keys, "--cpu-ranks", 2, "--out", tmp_path / "run")
    report = evaluation_of(tmp_path / "run")
    main, other = report["sets"]["main"], report["sets"]["more"]
    assert other["rows"] == 3 and main[figure] != other[figure]
    assert (main["rows"] * main[figure] + 3 * other[figure]) / report["rows"] == pytest.approx(report[figure])
    assert record_of(tmp_path / "run")["data"]["sets"]["more"]["train"]["used"] == 13
