"""`scorewright train`, with no arguments, as a new user gives it."""

import io
import json
import os
import pty
import random
import re
import subprocess
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import yaml
from PIL import Image

from core.rows.synthetic import write_synthetic_data
from tests.support.command import (
    COMMAND,
    ROOT,
    environment,
    evaluation_of,
    lines_of,
    receipt_of,
    record_of,
    scorewright,
    sha256,
)
from tests.support.errors import assert_refused
from tests.support.models import scorer_from_card


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    """In a hostile folder: it shadows our modules, and offers an nvcc that fails, as the CUDA base lacks one."""
    folder = tmp_path_factory.mktemp("home") / "my work: a,b"
    (folder / "bin").mkdir(parents=True)
    for name in ("trainer.py", "harness.py", "torch.py"):
        (folder / name).write_text("raise SystemExit('the working directory is on the import path')")
    tools = tmp_path_factory.mktemp("cuda") / "bin"
    tools.mkdir()
    (tools / "nvcc").symlink_to("/bin/false")
    done = scorewright(
        "train", "rm", cwd=folder, env={"HF_TOKEN": "hf_secret", "PATH": f"{tools}:{os.environ['PATH']}"}
    )
    (run,) = folder.glob("runs/*/rm")
    return run, done


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images") / "data"
    write_synthetic_data(folder)
    return folder


def test_it_learns_and_says_where_everything_is(first_run):
    run, done = first_run
    report = evaluation_of(run)
    assert report["pairs"] == 200 and report["accuracy"] >= 0.95 and report["history"][0]["accuracy"] < 0.7
    assert [row["step"] for row in lines_of(run / "metrics.jsonl")] == list(range(1, 193))
    assert [line.split()[0] for line in done.stdout.splitlines()] == ["Accuracy", "Model", "Report", "Receipt", "Next"]
    assert f"runs/{run.parent.name}/rm/model" in done.stdout
    assert "Using the venv runtime: no Docker engine" in done.stderr and "step 192/192  loss" in done.stderr
    assert "DeepSpeed" in (run / "train.log").read_text() and "DeepSpeed" not in done.stderr
    assert not (run / ".work").exists()


def test_the_receipt_has_the_hash_of_every_input_and_output(first_run, images):
    run, _ = first_run
    receipt, record = receipt_of(run), record_of(run)
    outputs = [*(run / "model").iterdir(), run / "recipe.yaml", run / "metrics.jsonl", run / "eval.json"]
    assert {each["name"]: each["digest"]["sha256"] for each in receipt["subject"]} == {
        str(path.relative_to(run)): sha256(path) for path in outputs if path.name != "receipt.json"
    }
    definition = receipt["predicate"]["buildDefinition"]
    inputs = {each["name"]: each for each in definition["resolvedDependencies"]}
    assert inputs["data/train/train.parquet"]["digest"]["sha256"] == sha256(images / "train.parquet")
    assert inputs["base-model/model.safetensors"]["annotations"]["pinned"] is False
    assert {"format_version": 2, **definition["externalParameters"]["recipe"]} == yaml.safe_load(
        (run / "recipe.yaml").read_text()
    )
    assert definition["externalParameters"]["recipe"]["model"]["stack"] == "transformers-4.48"
    assert record["legs"][0]["source"]["lock_sha256"] == sha256(ROOT / "pins" / "runtime.txt")
    (node,) = record["legs"][0]["nodes"]
    assert [(rank["rank"], rank["backend"], rank["packages"]["deepspeed"]) for rank in node["observed"]] == [
        (0, "gloo", "0.16.2"),
        (1, "gloo", "0.16.2"),
    ]
    assert (record["status"], record["steps_done"], record["metrics"]["accuracy"]) == (
        "finished",
        192,
        evaluation_of(run)["accuracy"],
    )
    assert receipt_of(run / "model") == receipt
    for private in ("hf_secret", "my work", "/tmp/", str(Path.home()) + "/", "wire"):
        assert private not in json.dumps(receipt) + re.sub(r'src="data:[^"]*', "", (run / "report.html").read_text())


def test_the_export_scores_in_plain_transformers_as_the_trainer_did(first_run, images):
    run, _ = first_run
    score = scorer_from_card(run / "model")
    rows = pyarrow.parquet.read_table(images / "evaluation.parquet").to_pylist()[:10]
    for row, recorded in zip(rows, lines_of(run / "eval_scores.jsonl"), strict=False):
        image = Image.open(io.BytesIO(row["image"]["bytes"]))
        scores = [score(row["question"], row[f"response_{number}"], image) for number in (1, 2)]
        assert scores == pytest.approx(recorded["scores"], abs=0.05)  # bf16; test_export.py holds fp32 to 1e-5


def test_the_checkpoint_is_12_bytes_a_parameter_as_planned(first_run):
    run, _ = first_run
    plan = json.loads(scorewright("plan", "rm", "--json").stdout)
    held = json.loads(scorewright("archive", "inspect", run, "--json").stdout)
    trained = record_of(run)["legs"][0]["nodes"][0]["observed"][0]["trainable_parameters"]
    assert (held["step"], held["ranks"], held["parameters"]) == (plan["steps"], 2, trained)
    size = sum(path.stat().st_size for path in run.glob("checkpoints/step-192/*"))
    assert size == held["bytes"] == pytest.approx(12 * trained, rel=0.01) and plan["checkpoint_bytes"] == 12 * trained


def test_a_run_is_never_overwritten(first_run):
    run, _ = first_run
    before = sha256(run / "receipt.json")
    assert_refused(scorewright("train", "rm", "--out", run, "--json", expect=2), "output_exists")
    assert sha256(run / "receipt.json") == before


@pytest.mark.slow
def test_the_cost_model_learns_too_under_a_progress_bar(tmp_path):
    screen, terminal = pty.openpty()
    settings = environment({"TERM": "xterm", "COLUMNS": 100})
    command = [*COMMAND, "train", "cm", "--json"]
    with subprocess.Popen(command, cwd=tmp_path, env=settings, stdout=subprocess.PIPE, stderr=terminal) as process:
        os.close(terminal)
        shown = b""
        with pytest.raises(OSError):  # how a terminal's end is told
            while True:
                shown += os.read(screen, 1 << 16)
        document = json.load(process.stdout)
    assert (process.returncode, document["status"]) == (0, "finished")
    assert "━" in shown.decode() and " left" in shown.decode()
    report = evaluation_of(Path(document["run"]))
    assert report["accuracy"] >= 0.95 and report["sign_accuracy"] >= 0.95


@pytest.mark.slow
def test_with_the_images_shuffled_there_is_nothing_to_learn(images, tmp_path):
    for path in images.iterdir():
        table = pyarrow.parquet.read_table(path)
        order = random.Random(0).sample(range(len(table)), len(table))
        shuffled = table.set_column(table.column_names.index("image"), "image", table["image"].take(order))
        pyarrow.parquet.write_table(shuffled, tmp_path / path.name)
    scorewright("train", "rm", "data.train=train.parquet", "data.eval=evaluation.parquet", "--out", "run", cwd=tmp_path)
    assert evaluation_of(tmp_path / "run")["accuracy"] < 0.62
