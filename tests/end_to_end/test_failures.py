import json

import pytest
import torch

from harness.launch.gpus import holder_of
from tests.support.command import assert_valid_receipts, receipt_of, record_of, scorewright, sha256, wait_until
from tests.support.data import text_data
from tests.support.faults import wait_until_dead
from tests.support.nvml import uuid_of
from tests.support.toy import variant


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tensors", "settings", "code", "named"),
    [({"model.norm.weight": torch.ones(7)}, {}, 2, "model.norm.weight"), ({}, {"hidden_act": "zigzag"}, 1, "zigzag")],
    ids=["bad input", "crash"],
)
def test_a_failed_run_shows_the_ranks_error_and_has_a_receipt(models, tmp_path, tensors, settings, code, named):
    base = variant(models("llama"), tmp_path / "base", lambda weights: weights.update(tensors), **settings)
    arguments = ["model.source=base", *text_data(tmp_path), "--cpu-ranks", 2, "--out", "run", "--json"]
    done = scorewright("train", "rm", *arguments, cwd=tmp_path, expect=code)
    assert "failed: " in done.stderr and named in done.stderr and "ChildFailedError" not in done.stderr
    assert json.loads(done.stdout)["status"] == record_of(tmp_path / "run")["status"] == "failed"
    assert_valid_receipts(tmp_path / "run")
    receipt = receipt_of(tmp_path / "run")
    assert [each["name"] for each in receipt["subject"]] == ["recipe.yaml"]
    assert sha256(base / "model.safetensors") in json.dumps(receipt)


@pytest.mark.slow
def test_a_detached_run_queues_takes_the_freed_gpu_and_checks_its_uuid(nvml, tmp_path, monkeypatch):
    """CUDA cannot see the stand-in's GPUs, which is what an engine that ignores the request looks like."""
    env, run = nvml.has({"used": 5000}, {"used": 5000}), tmp_path / "run"
    done = scorewright("train", "rm", "--gpus", 1, "--wait", "--detach", "--out", run, "--json", env=env)
    assert json.loads(done.stdout) == {"run": str(run), "status": "waiting"}
    states = {each["run"]: each["status"] for each in json.loads(scorewright("runs", "--json").stdout)}
    assert states[str(run)] == "waiting"

    nvml.has({"used": 5000}, {})
    monkeypatch.setenv("SCOREWRIGHT_LOCK_DIR", str(env["SCOREWRIGHT_LOCK_DIR"]))
    wait_until(lambda: record_of(run)["legs"][0]["nodes"][0]["declared"])
    assert holder_of(uuid_of(1)) and not holder_of(uuid_of(0))
    wait_until_dead(run)
    assert not holder_of(uuid_of(1))
    assert f"the run reserved {uuid_of(1)}, and CUDA sees no GPU" in (run / "train.log").read_text()
    (attempt,) = record_of(run)["legs"]
    declared = attempt["nodes"][0]["declared"]
    assert (attempt["exit_code"], declared["driver"], declared["gpus"][0]["uuid"]) == (3, "570.124.06", uuid_of(1))
    assert declared["gpus"][0]["energy_joules"] > 0
