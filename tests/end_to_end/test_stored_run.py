"""What earlier releases stored must verify, open, resume and replay. tests/stored/README.md describes each folder."""

import json
import shutil
import zipfile
from pathlib import Path

import pytest

from harness.host.source import read_archive
from tests.support.calling import VENV, call, call_json, launch_json
from tests.support.command import (
    RELEASED,
    STORED,
    assert_valid_receipts,
    checkout_of,
    evaluation_of,
    lines_of,
    receipt_of,
    record_of,
    scorewright,
    sha256,
    weights_of,
)
from tests.support.forging import forge_file

FINISHED = ["lora", "transformers-5", "sweep/lr-2e-2"]
STOPPED = ["ppo", "sweep/lr-1e-2"]
PAIRS = ["model.source=base", "data.train=pairs.jsonl", "data.eval=held-out.jsonl"]
SCORERS = ["reward.model=lora", "cost.model=sweep/lr-2e-2"]


@pytest.fixture
def lab(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "lab"))


@pytest.fixture
def first(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "first"))


def inputs_of(run):
    return SCORERS if run == "ppo" else []


def unbroken_twin(run, source):
    """Trains the run's own command line again, with the source that made it."""
    scorewright(
        *record_of(Path(run))["legs"][0]["command"], *inputs_of(run), "--out", "twin", env={"PYTHONPATH": source}
    )
    return Path("twin")


def source_of(run):
    with zipfile.ZipFile(next(Path(run).glob("source/*.zip"))) as archive:
        archive.extractall("release")
    return Path("release").resolve()


def test_every_run_verifies_and_opens_and_no_file_changes(lab):
    before = {path: sha256(path) for path in Path().rglob("*") if path.is_file()}
    for run in (*FINISHED, *STOPPED, "lora/model", "bundle"):
        found = call_json("verify", run, *inputs_of(run))
        assert "base-model/model.safetensors" in found["checked"] and not found["differences"], run
        assert_valid_receipts(Path(run))
    assert "scorers/cost-0/receipt.json" in call_json("verify", "ppo", *SCORERS)["checked"]
    for signed in ("lora", "lora/model", "bundle"):
        assert call_json("verify", signed, "--key", "lab.key.pub")["signature"] == "good"
    states = {Path(each["run"]).name: each["status"] for each in call_json("runs", ".") if "bundle" not in each["run"]}
    assert states == {
        **dict.fromkeys(["lora", "transformers-5", "lr-2e-2"], "finished"),
        **{"ppo": "stopped", "lr-1e-2": "stopped", "lr-5e-3": "planned"},
    }
    assert "lr-2e-2" in call("compare", "sweep", expect=[0]).stdout
    for run in ("lora", "ppo", "transformers-5"):
        assert run in call("compare", run, expect=[0]).stdout
        assert "Tokenizing" in call("logs", run, expect=[0]).stdout
    assert call_json("diff", "sweep/lr-2e-2", "sweep/lr-1e-2", expect=[1])["recipe"] == {"optimizer.lr": [2e-2, 1e-2]}
    assert call_json("plan", "rm", "--recipe", "lora")["steps"] == 16
    assert before == {path: sha256(path) for path in before}


def test_the_archive_restores_its_checkpoint_and_the_export_and_bundle_can_be_made_again(lab):
    shutil.rmtree("ppo/checkpoints/step-3")
    call("archive", "restore", "archive", "--out", "ppo/checkpoints/step-3", expect=[0])
    assert "checkpoints/step-3/rank-0-00000.safetensors" in call_json("verify", "ppo", *SCORERS)["checked"]
    assert call_json("archive", "inspect", "ppo")["step"] == 3
    call("export", "lora", "--format", "transformers", "--out", "exported", expect=[0])
    assert sha256(Path("exported/model.safetensors")) == weights_of(Path("lora"))["model.safetensors"]
    call("bundle", "lora", "--without", "packages", "--out", "again", expect=[0])
    assert call_json("verify", "again", "--key", "lab.key.pub")["signature"] == "good"


def test_the_first_format_opens_and_resumes(first):
    run = Path("run")
    assert {"metrics.jsonl", "data/train/train.jsonl", "base-model/model.safetensors"} <= {
        *call_json("verify", run)["checked"]
    }
    assert_valid_receipts(run)
    (state,) = call_json("runs", run)
    assert state["status"] == "stopped" and call_json("archive", "inspect", run)["step"] == state["checkpoint"]
    written = receipt_of(run)["predicate"]["buildDefinition"]["externalParameters"]["recipe"]

    scorewright("resume", run, "--allow-changed-environment")
    earlier, _, attempt = record_of(run)["legs"]
    assert (attempt["status"], attempt["start_step"]) == ("finished", state["checkpoint"])
    assert read_archive(run / "source" / f"{attempt['source']['sha256']}.zip", attempt["source"]["sha256"])
    assert any("digest of Scorewright's source" in change for change in attempt["changes"])
    assert attempt["compute"]["group_elements"] == 2**26
    assert not any("group_elements" in change for change in attempt["changes"])
    assert earlier["recipe"] == {"format_version": 1, **written} and "recipe" not in attempt
    assert_valid_receipts(run)
    unbroken = json.loads(Path("unbroken-losses.json").read_text())
    assert [row["loss"] for row in lines_of(run / "metrics.jsonl")] == pytest.approx(unbroken, abs=1e-4)


@pytest.mark.slow
def test_the_models_give_what_their_runs_recorded(lab):
    for model in ("lora", "lora/adapter", "lora/checkpoints/step-16", "sweep/lr-2e-2"):
        run = Path("lora" if model.startswith("lora") else model)
        base = ["model.base=base"] * model.startswith("lora/")
        scorewright("score", model, *base, "--data", "held-out.jsonl", "--out", f"{len(model)}.jsonl", *VENV)
        found, recorded = lines_of(Path(f"{len(model)}.jsonl")), lines_of(run / "eval_scores.jsonl")
        for row, expected in zip(found, recorded, strict=True):
            assert row["scores"] == pytest.approx(expected["scores"], abs=1e-4), model
    found = launch_json("eval", "sweep/lr-2e-2", "--data", "held-out.jsonl", *VENV)
    assert (found["accuracy"], found["trained_on"]["rows"]) == (evaluation_of(Path("sweep/lr-2e-2"))["accuracy"], 0)
    for policy in ("transformers-5", "ppo/checkpoints/step-3"):
        more = ["model.base=base"] if "ppo" in policy else ["model.stack=transformers-5"]
        scorewright(
            "generate",
            policy,
            *more,
            "generation.max_new_tokens=4",
            "--data",
            "prompts.jsonl",
            "--out",
            "g.jsonl",
            *VENV,
        )
        assert len(lines_of(Path("g.jsonl"))) == 32
        Path("g.jsonl").unlink()


@pytest.mark.slow
@pytest.mark.parametrize("run", [*FINISHED, "ppo", "bundle"])
def test_a_run_replays_with_our_code_and_with_its_own(lab, run):
    ours = launch_json("replay", run, *inputs_of(run), *VENV)
    assert ours["other_code"] and ours["verdict"] in ("close", "identical")
    assert ours["verdict"] == "close" or (ours["same_updates"] and not ours["coverage"]["files"]["differing"])
    own = launch_json("replay", run, *inputs_of(run), "--source", "recorded", *VENV)
    assert own["verdict"] == ("close" if own["other_hardware"] else "identical")


@pytest.mark.slow
def test_a_forged_card_or_model_is_never_identical(lab):
    for name in ("model/README.md", "model/model.safetensors"):
        forge_file(Path("sweep/lr-2e-2"), name)
    found = launch_json("replay", "sweep/lr-2e-2", *VENV)
    assert (found["verdict"], found["coverage"]["final_model"]) == ("close", False)
    files = found["coverage"]["files"]
    assert {"model/README.md", "model/model.safetensors"} <= {*files["differing"], *files["not_compared"]}


@pytest.mark.slow
@pytest.mark.parametrize("run", ["ppo", "run"])
def test_a_stopped_run_ends_on_its_releases_own_bits(run, request, tmp_path):
    """A checkpoint has the bits of the processor that made it, so on any other it is compared with a resumed twin."""
    request.getfixturevalue("lab" if run == "ppo" else "first")
    source = source_of(run) if run == "ppo" else checkout_of("2414f91", tmp_path / "release")
    twin, stored = unbroken_twin(run, source), lines_of(Path(run, "metrics.jsonl"))
    copied = shutil.copytree(run, Path("copied"))
    choice = "recorded" if run == "ppo" else source
    scorewright("resume", run, *inputs_of(run), "--source", choice, "--allow-changed-environment")
    legs = record_of(Path(run))["legs"]
    assert legs[-1]["status"] == "finished" and legs[-1]["source"]["sha256"] == legs[0]["source"]["sha256"]
    call("verify", run, *inputs_of(run), expect=[0])
    figures = [[(row["loss"], row["grad_norm"]) for row in rows] for rows in (stored, lines_of(twin / "metrics.jsonl"))]
    if figures[0] != figures[1][: len(stored)]:
        scorewright(
            "resume", twin := copied, *inputs_of(run), "--allow-changed-environment", env={"PYTHONPATH": source}
        )
    assert weights_of(Path(run)) == weights_of(twin) and evaluation_of(Path(run)) == evaluation_of(twin)


@pytest.mark.slow
def test_a_stopped_run_resumes_with_our_code_and_then_replays_with_both(lab):
    assert "--source recorded" in scorewright("resume", "ppo", *SCORERS, expect=2).stderr
    scorewright("resume", "ppo", *SCORERS, "--allow-changed-environment")
    record = record_of(Path("ppo"))
    assert (record["status"], record["bits_may_differ"], record["legs"][-1]["keep_best"]) == ("finished", True, False)
    call("verify", "ppo", *SCORERS, expect=[0])
    assert launch_json("replay", "ppo", *SCORERS)["verdict"] in ("close", "identical")
    own = launch_json("replay", "ppo", *SCORERS, "--source", "recorded")
    assert own["verdict"] == ("close" if own["other_hardware"] else "identical")


@pytest.mark.slow
@pytest.mark.parametrize(
    "how", [["--allow-changed-environment"], ["--source", "recorded", "--allow-changed-environment"]]
)
def test_a_stopped_sweep_is_finished(lab, how):
    scorewright("resume", "sweep", *PAIRS, *how)
    assert [each["status"] for each in call_json("runs", "sweep")] == ["finished"] * 3
    versions = {record_of(Path("sweep", name))["legs"][-1]["source"]["version"] for name in ("lr-1e-2", "lr-5e-3")}
    assert (versions == {"0.1.0"}) == ("--source" in how)
    for run in Path("sweep").glob("lr-*"):
        call("verify", run, expect=[0])
