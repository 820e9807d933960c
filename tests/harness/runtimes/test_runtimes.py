"""When `auto` falls back to the venv, and when it must not."""

import re
import socket

import pytest

from core.base.errors import RunFailed
from core.base.package_versions import locked_versions
from core.recipe.schema import ComputeSection
from core.stored.run_folder import RunFolder
from harness.host.paths import DEFAULT_STACK, STACKS
from harness.host.source import stage_source
from harness.report.terminal import PlainReporter
from harness.runtimes.base import GpuHost, RuntimeUnavailable
from harness.runtimes.docker.image import shows_toolkit
from harness.runtimes.docker.runtime import container_options, driver_refusal
from harness.runtimes.launch import Launch
from harness.runtimes.registry import open_runtime
from harness.runtimes.venv import built_environment
from tests.support.command import ROOT, USERS_ENVIRONMENT, scorewright
from tests.support.engines import hosts_engine, image_of
from tests.support.errors import refused
from trainer.runtime.process import rank_environment


@pytest.fixture
def opened(tmp_path):
    return lambda choice: open_runtime(
        choice, False, DEFAULT_STACK, GpuHost("580.65.06", ("H100",)), stage_source(tmp_path), PlainReporter()
    )


@pytest.fixture
def engine(monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", USERS_ENVIRONMENT.get("DOCKER_HOST", ""))
    return hosts_engine()


def test_under_slurm(opened, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    runtime, reason = opened("auto")
    assert runtime.name == "venv" and "Slurm" in reason


def test_a_base_that_cannot_be_pulled_is_a_reason_only_for_auto(opened, engine, monkeypatch, capsys):
    with socket.socket() as registry:  # ours, and it refuses every connection
        registry.bind(("127.0.0.1", 0))
        monkeypatch.setenv("SCOREWRIGHT_BASE_IMAGE", f"127.0.0.1:{registry.getsockname()[1]}/base:1")
        runtime, reason = opened("auto")
        assert runtime.name == "venv" and "could not be pulled" in reason
        assert ("no NVIDIA Container Toolkit" in capsys.readouterr().err) != shows_toolkit(engine)
        with refused("image_not_pulled", kind=RuntimeUnavailable):
            opened("docker")


def test_a_build_that_fails_is_an_error(opened, engine, compile_c, monkeypatch):
    with image_of(engine, compile_c("probe.c", "probe", "-static")) as has_no_shell:
        monkeypatch.setenv("SCOREWRIGHT_BASE_IMAGE", has_no_shell)
        with refused("image_not_built", kind=RunFailed):
            opened("auto")


def test_the_other_stack_gets_its_own_venv_interpreter_and_lock(tmp_path):
    other = STACKS["transformers-5"]
    assert built_environment(other.lock) != built_environment(DEFAULT_STACK.lock)
    options = container_options(Launch("probe", RunFolder(tmp_path), {}), other, [])
    assert options["command"][-1].endswith("pins/transformers-5.txt")
    venv = options["entrypoint"][0].removesuffix("/bin/python")
    assert f"cp -as /opt/venv {venv} " in (ROOT / "Dockerfile").read_text()


def test_the_stacks_differ_only_in_transformers_and_what_it_needs():
    older, newer = (locked_versions(stack.lock) for stack in STACKS.values())
    assert {name for name in older if older[name] != newer[name]} == {
        "transformers",
        "tokenizers",
        "huggingface-hub",
        "peft",
    }


def test_the_usual_workarounds_for_nccl_reach_a_trainer_on_one_node(tmp_path, monkeypatch):
    words = ["NVLS_ENABLE", "CUMEM_ENABLE", "CUMEM_HOST_ENABLE", "IB_DISABLE", "P2P_LEVEL", "MNNVL_ENABLE", "CROSS_NIC"]
    workarounds = {f"NCCL_{word}": "0" for word in words} | {"TORCH_NCCL_BLOCKING_WAIT": "1"}
    for name, value in workarounds.items():
        monkeypatch.setenv(name, value)
    settings = Launch("train", RunFolder(tmp_path), {}, ["GPU-a", "GPU-b"]).environment(tmp_path, tmp_path)
    for deterministic in (True, False):
        assert (settings | rank_environment(ComputeSection(deterministic=deterministic))).items() >= workarounds.items()


def test_the_hosts_settings_cannot_undo_determinism_on_a_gpu(tmp_path, monkeypatch):
    of_the_sums = ("NCCL_ALGO", "NCCL_PROTO", "NCCL_MIN_NCHANNELS", "NCCL_MAX_CTAS", "NCCL_BUFFSIZE", "NCCL_CONF_FILE")
    for name in (*of_the_sums, "NCCL_DEBUG", "NVIDIA_TF32_OVERRIDE"):
        monkeypatch.setenv(name, "host's")
    settings = Launch("train", RunFolder(tmp_path), {}, ["GPU-a", "GPU-b"]).environment(tmp_path, tmp_path)
    assert [name for name, value in settings.items() if value == "host's"] == ["NCCL_DEBUG"]
    settings |= rank_environment(ComputeSection(threads=3))
    assert (
        settings.items()
        >= {
            "CUDA_VISIBLE_DEVICES": "GPU-a,GPU-b",
            "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
            "NCCL_ALGO": "Ring",
            "NCCL_NVLS_ENABLE": "0",
            "OMP_NUM_THREADS": "3",
        }.items()
    )


@pytest.mark.parametrize(
    ("driver", "name", "is_accepted"),
    [
        ("570.124.06", "NVIDIA GeForce RTX 4090", True),
        ("580.65.06", "NVIDIA H100 80GB HBM3", True),
        ("535.183.01", "NVIDIA A100-SXM4-80GB", True),
        ("550.54.15", "NVIDIA RTX A6000", True),
        ("550.54.15", "NVIDIA GeForce RTX 4090", False),
        ("565.57.01", "NVIDIA TITAN RTX", False),
        ("545.23.08", "NVIDIA A100-SXM4-80GB", False),
        ("525.147.05", "NVIDIA A100-SXM4-80GB", False),
    ],
)
def test_the_cuda_base_accepts_what_its_requirement_lists(monkeypatch, driver, name, is_accepted):
    host = GpuHost(driver, (name,))
    assert (driver_refusal(host) is None) == is_accepted
    monkeypatch.setenv("SCOREWRIGHT_BASE_IMAGE", "ubuntu:24.04")
    assert driver_refusal(host) is None


@pytest.mark.slow
def test_a_driver_that_the_base_refuses_is_named_before_anything_is_built(nvml, tmp_path):
    env = nvml.has({}, driver="545.23.08")
    trained = scorewright("train", "rm", "--gpus", 1, "--runtime", "docker", cwd=tmp_path, env=env, expect=3).stderr
    planned = scorewright("plan", "rm", "--recipe", "llava-1.5-7b", "--gpus", 1, env=env).stdout
    rehearsed = scorewright("plan", "rm", "--gpus", 1, "--rehearse", "--runtime", "docker", env=env, expect=3).stderr
    for said in (trained, rehearsed, scorewright("doctor", env=env).stdout):
        assert "refuses driver 545.23.08" in said and "--runtime venv" in said and "SCOREWRIGHT_BASE_IMAGE" in said
    assert re.search(r"Runtime +venv, .* refuses driver 545", planned) and not (tmp_path / "runs").exists()
