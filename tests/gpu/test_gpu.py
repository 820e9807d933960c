"""For whoever has an idle GPU: `make test-gpu`."""

import json
import shutil
import subprocess

import pytest

from tests.end_to_end.test_parity import assert_matches_the_plain_loop, folder, reference  # noqa: F401 - fixtures
from tests.support.command import USERS_ENVIRONMENT, losses_of, record_of, scorewright, start, users, weights_of
from tests.support.data import text_data
from tests.support.faults import experiment, kill_everything, wait_for_step
from tests.support.models import build_text_model

pytestmark = pytest.mark.gpu
REAL_HOST = users("CUDA_VISIBLE_DEVICES", "SCOREWRIGHT_LOCK_DIR", "DOCKER_HOST")
RUNTIME = ["--allow-unpinned"] if USERS_ENVIRONMENT.get("ALLOW_UNPINNED") else ["--runtime", "venv"]


@pytest.fixture(scope="module")
def gpus():
    found = json.loads(scorewright("gpus", "--json", env=REAL_HOST).stdout)
    assert any(gpu["state"] == "idle" for gpu in found), f"these tests need an idle GPU, and found {found}"
    return found


@pytest.fixture(scope="module")
def devices(gpus):
    """Two GPUs where two are idle, so that NCCL has something to do."""
    return ["--gpus", min(2, sum(gpu["state"] == "idle" for gpu in gpus)), *RUNTIME]


@pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="needs nvidia-smi")
def test_nvml_agrees_with_nvidia_smi(gpus):
    query = ["nvidia-smi", "--query-gpu=index,uuid,memory.used", "--format=csv,noheader,nounits"]
    for line in subprocess.run(query, capture_output=True, text=True, check=True).stdout.splitlines():
        index, uuid, used = line.split(", ")
        gpu = gpus[int(index)]
        assert gpu["uuid"] == uuid
        assert gpu["state"] != "idle" or abs(int(gpu["reason"].split()[0]) - int(used)) <= 2


def test_ten_updates_match_plain_pytorch_on_the_cpu(folder, reference, devices):  # noqa: F811
    assert_matches_the_plain_loop(folder, reference, folder / "on-gpu", devices, REAL_HOST)


def test_the_same_bits_twice_and_after_a_kill(models, devices, tmp_path):
    command = [*experiment(tmp_path), *devices]
    scorewright(*command, "--out", tmp_path / "unbroken", env=REAL_HOST)
    process = start(*command, "--out", tmp_path / "killed", env=REAL_HOST)
    wait_for_step(tmp_path / "killed", 65, process)
    kill_everything(tmp_path / "killed", process)
    scorewright("resume", tmp_path / "killed", "--wait", *RUNTIME, env=REAL_HOST)
    assert weights_of(tmp_path / "killed") == weights_of(tmp_path / "unbroken")
    assert losses_of(tmp_path / "killed") == losses_of(tmp_path / "unbroken")


def test_peak_memory_is_near_the_plan(models, devices, tmp_path):
    shape = {"hidden_size": 2048, "intermediate_size": 5504, "num_hidden_layers": 6, "num_attention_heads": 16}
    build_text_model("llama", tmp_path / "base", num_key_value_heads=16, **shape)
    arguments = ["rm", f"model.source={tmp_path / 'base'}", *text_data(tmp_path, train=1200), *devices]
    arguments += ["train.batch_rows=400", "train.epochs=1", "checkpoint.keep=0"]
    planned = json.loads(scorewright("plan", *arguments, "--json", env=REAL_HOST).stdout)["gpu_bytes"]
    scorewright("train", *arguments, "--out", tmp_path / "run", env=REAL_HOST)
    (node,) = record_of(tmp_path / "run")["legs"][0]["nodes"]
    assert [rank["gpu_uuid"] for rank in node["observed"]] == [gpu["uuid"] for gpu in node["declared"]["gpus"]]
    # torch's figure leaves out the CUDA context and NCCL, for which the plan allows 1.5 GB.
    assert max(rank["peak_gpu_bytes"] for rank in node["observed"]) == pytest.approx(planned - 1.5e9, rel=0.2)
