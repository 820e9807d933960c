"""What `clean` and `resume` may delete, on copies of stored runs."""

import fcntl
import json
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from core.stored.checkpoint import own_steps
from core.stored.run_folder import RunFolder
from harness.commands.clean import clean, plan_cleaning
from harness.provenance.runs import register_run
from harness.receipts.statement import Receipt
from harness.report.reporter import QuietReporter
from harness.run.run_lock import refuse_shared_checkpoints
from tests.support.command import STORED, receipt_of, scorewright, sha256
from tests.support.errors import assert_refused, refused
from tests.support.faults import flip_a_byte, newest_checkpoint

RUNS = STORED.parent / "0.1.0"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SCOREWRIGHT_CACHE", str(tmp_path / "cache"))


def copy_of(name, run, steps=(101, 102, 103), invocation=None):
    """A stored run, with intact checkpoints of these steps, and optionally another id."""
    shutil.copytree(RUNS / name, run)
    receipt, saved = receipt_of(run), newest_checkpoint(RUNS / name)
    metadata = receipt["predicate"]["runDetails"]["metadata"]
    metadata["invocationId"] = invocation or metadata["invocationId"]
    (run / "receipt.json").write_text(json.dumps(receipt))
    shutil.rmtree(run / "checkpoints")
    for step in steps:
        folder = shutil.copytree(saved, run / "checkpoints" / f"step-{step}")
        state, manifest = (json.loads((folder / each).read_text()) for each in ("state.json", "manifest.json"))
        (folder / "state.json").write_text(json.dumps(state | {"step": step, "run": metadata["invocationId"]}))
        manifest["files"]["state.json"] = sha256(folder / "state.json")
        (folder / "manifest.json").write_text(json.dumps(manifest))
    return run


def damage(checkpoint):
    flip_a_byte(min(checkpoint.glob("rank-*")))


def link(path, target):
    shutil.rmtree(path, ignore_errors=True)
    path.symlink_to(target)


def cleaned(run):
    clean(plan_cleaning(RunFolder(run), QuietReporter()))
    return sorted(path.name for path in (run / "checkpoints").iterdir())


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@settings(max_examples=20)
@given(st.sampled_from(["lora", "ppo"]), st.lists(st.sampled_from(["intact", "damaged", "foreign"]), max_size=4))
def test_with_no_model_the_newest_intact_checkpoint_stays_and_no_older_one(name, states):
    with tempfile.TemporaryDirectory() as scratch:
        run = copy_of(name, Path(scratch, "run"), steps=range(100, 101 + len(states)))
        shutil.rmtree(run / "model", ignore_errors=True)
        by_name = {f"step-{step}": state for step, state in enumerate(["intact", *states], 100)}
        for folder, state in by_name.items():
            if state == "damaged":
                damage(run / "checkpoints" / folder)
            elif state == "foreign":
                shutil.copy(newest_checkpoint(STORED / "run") / "state.json", run / "checkpoints" / folder)
        newest = max(folder for folder, state in by_name.items() if state == "intact")
        assert cleaned(run) == [folder for folder, state in by_name.items() if folder >= newest or state == "foreign"]


@pytest.mark.parametrize(
    ("spoil", "left"),
    [
        (lambda run: None, []),
        (lambda run: flip_a_byte(run / "model" / "model.safetensors"), ["step-103"]),
        (lambda run: link(run / "model", RUNS / "transformers-5" / "model"), ["step-103"]),
        (lambda run: shutil.rmtree(run / "adapter"), ["step-103"]),
    ],
    ids=["intact", "damaged", "another run's", "no adapter"],
)
def test_a_finished_run_keeps_a_checkpoint_unless_it_has_its_own_exports(tmp_path, spoil, left):
    run = copy_of("lora", tmp_path / "run")
    spoil(run)
    assert cleaned(run) == left


@pytest.mark.parametrize("has_own_best", [True, False])
def test_the_best_checkpoint_stays_unless_the_best_model_is_the_runs_own(tmp_path, has_own_best):
    report = json.loads((RUNS / "lora" / "eval.json").read_text())
    last = report["history"][-1]
    report["history"] = [last | {"step": 1, "epoch": 1.0, "accuracy": 1.0, "loss": 0.0}, last | {"accuracy": 0.0}]
    run, other = (copy_of("lora", tmp_path / name, [1, 103], name) for name in ("run", "other"))
    for folder in (run, other):
        (folder / "eval.json").write_text(json.dumps(report))
    if not has_own_best:
        link(run / "best-model", other / "best-model")
    assert cleaned(run) == ([] if has_own_best else ["step-1"])


@pytest.mark.parametrize("invocation", [None, "another"], ids=["a copy", "another run"])
@pytest.mark.parametrize(
    "linked", ["checkpoints", "checkpoints/step-101", "checkpoints/damaged-step-9-ab", ".work", "checkpoint-models"]
)
def test_no_link_is_followed_into_another_run(tmp_path, linked, invocation):
    run, other = copy_of("lora", tmp_path / "run"), copy_of("lora", tmp_path / "other", invocation=invocation)
    leftovers = "checkpoints/damaged-step-9-ab", "checkpoints/.step-9.partial", ".work", "checkpoint-models/.making"
    for name in leftovers:
        (other / name).mkdir(parents=True)
        (other / name / "file").write_text("theirs")
    before = files_of(other)
    link(run / linked, other / linked)
    cleaned(run)
    assert files_of(other) == before and (run / linked).is_symlink()
    if linked == "checkpoints":
        with refused("checkpoints_in_use"):
            refuse_shared_checkpoints(RunFolder(run))


def test_a_linked_checkpoint_does_not_stand_in_for_the_runs_own(tmp_path):
    run, copy = (copy_of("ppo", tmp_path / name) for name in ("run", "copy"))
    link(run / "checkpoints" / "step-103", copy / "checkpoints" / "step-103")
    assert own_steps(run / "checkpoints", Receipt.read(run / "receipt.json").invocation) == [102, 101]
    assert cleaned(run) == ["step-102", "step-103"]


def test_checkpoints_on_another_disk_are_freed_by_their_id_unless_a_copy_shares_them(tmp_path):
    run, disk = copy_of("lora", tmp_path / "run"), tmp_path / "disk"
    link(run / "checkpoints", (run / "checkpoints").rename(disk))
    register_run(RunFolder(run))
    refuse_shared_checkpoints(RunFolder(run))
    assert len(cleaned(shutil.copytree(run, tmp_path / "copy", symlinks=True))) == 3

    shutil.copytree(newest_checkpoint(STORED / "run"), disk / "step-2")
    for name in ("step-7", ".step-8.partial"):
        (disk / name).mkdir()
    assert cleaned(run) == [".step-8.partial", "step-2", "step-7"]
    with refused("checkpoints_in_use"):
        refuse_shared_checkpoints(RunFolder(run))


def test_leftovers_are_freed_unless_the_run_is_live_or_they_have_another_runs_id(tmp_path):
    run = copy_of("lora", tmp_path / "run")
    shutil.copytree(newest_checkpoint(STORED / "run"), run / "checkpoints" / "damaged-step-2-ab")
    for name in ("checkpoints/damaged-step-9-ab", "checkpoints/.step-101.partial", ".work"):
        (run / name).mkdir()
    with (run / "train.log").open("ab") as log:
        fcntl.flock(log, fcntl.LOCK_EX)
        assert len(cleaned(run)) == 6
    assert cleaned(run) == ["damaged-step-2-ab"] and not (run / ".work").exists()


@pytest.mark.slow
def test_resume_leaves_another_runs_checkpoints_as_they_are(tmp_path):
    run, other = (copy_of("ppo", tmp_path / name, invocation=name) for name in ("run", "other"))
    link(run / "checkpoints", other / "checkpoints")
    before = files_of(other)
    places = {"model.source": "base", "data.train": "prompts.jsonl", "reward.model": "lora"}
    inputs = [f"{key}={RUNS / name}" for key, name in (places | {"cost.model": "sweep/lr-2e-2"}).items()]
    assert_refused(scorewright("resume", run, *inputs, "--runtime", "venv", "--json", expect=2), "checkpoints_in_use")
    assert files_of(other) == before
