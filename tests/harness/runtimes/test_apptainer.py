"""What a real Apptainer gives a container, on an image that holds one static program."""

import fcntl
import os
import shutil
import socket
import subprocess

import psutil
import pytest

from core.base.errors import NoResources, RunFailed
from core.base.file_locks import is_locked
from harness.host.paths import DEFAULT_STACK
from harness.host.source import stage_source
from harness.report.terminal import PlainReporter
from harness.runtimes.apptainer import base_image as digests
from harness.runtimes.apptainer.base_image import Base
from harness.runtimes.apptainer.builder import package_steps
from harness.runtimes.apptainer.image import _key
from harness.runtimes.apptainer.runtime import must_unpack
from harness.runtimes.base import GpuHost, RuntimeUnavailable
from harness.runtimes.registry import check_runtime, choice_for_replay, open_runtime
from tests.support.command import COMMAND, ROOT, scorewright, sha256, wait_until
from tests.support.engines import is_alive, needs_apptainer, report_of
from tests.support.errors import refused
from tests.support.nvml import uuid_of

GPUS = GpuHost("580.65.06", ("H100",))


@pytest.fixture(scope="module")
def sif(probe, tmp_path_factory):
    needs_apptainer()
    root = tmp_path_factory.mktemp("image") / "root"
    for name in ("usr/bin", "etc", "tmp", "var/tmp"):
        (root / name).mkdir(parents=True)
    shutil.copy(probe, root / "usr" / "bin" / "python")
    subprocess.run(["apptainer", "--quiet", "build", root.with_name("probe.sif"), root], check=True)
    return root.with_name("probe.sif")


@pytest.fixture
def opened(sif, awkward, monkeypatch):
    monkeypatch.setenv("SCOREWRIGHT_CACHE", str(awkward / "cache"))
    monkeypatch.setenv("SCOREWRIGHT_IMAGE", str(shutil.copy(sif, awkward)))
    source = stage_source(awkward / "run" / "source")
    return lambda gpus=None: open_runtime("apptainer", False, DEFAULT_STACK, gpus, source, PlainReporter())[0]


def put_on_path(monkeypatch, program, script):
    program.parent.mkdir(exist_ok=True)
    program.write_text(f"#!/bin/sh\n{script}\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{program.parent}:{os.environ['PATH']}")


def test_a_container_is_shut_in(launch, opened, sif, monkeypatch):
    for name in ("HF_TOKEN", "APPTAINERENV_ONE", "SINGULARITYENV_TWO", "https_proxy"):
        monkeypatch.setenv(name, "secret")
    for name in ("APPTAINER_BIND", "APPTAINER_BINDPATH", "SINGULARITY_BIND"):
        monkeypatch.setenv(name, f"{sif}:/leak")
    runtime, job = opened(), launch()
    with runtime.start(job) as wait:
        assert wait(120) == 7, job.run.log.read_text()
    report = report_of(job)
    assert {key for key, value in report.items() if key[:2] in ("r ", "a ") and value == "yes"} == {
        "r /scorewright/inputs/model/weights",
        "r /opt/scorewright/Dockerfile",
        "a /scorewright/run/output",
    }
    assert int(report["uid"]) == (job.run.root / "output").stat().st_uid == os.getuid()
    assert int(report["permitted"], 16) == 0 and report["pid"] != "1"
    assert int(report["shm_mib"]) > 64 and int(report["tmp_mib"]) > 64
    assert "net lo" in report and not any(key.startswith(("net eth", "net en")) for key in report)
    assert "secret" not in str(report) and (report["env HOME"], report["env CUDA_VISIBLE_DEVICES"]) == ("/tmp", "")
    described = runtime.describe()
    assert (described["image"], described["base_image"]) == ({"id": f"sha256:{sha256(sif)}"}, None)
    assert described["gpu_isolation"] is None and "/" not in str(described)


@pytest.mark.parametrize(
    "victim", ["nobody", *(pytest.param(n, marks=pytest.mark.slow) for n in ("keeper", "apptainer"))]
)
def test_gpu_locks_last_exactly_as_long_as_the_container_and_no_process_is_left(launch, opened, tmp_path, victim):
    runtime, before = opened(), psutil.Process().children()
    with (tmp_path / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        job = launch(lock_descriptors=(lock.fileno(),))
        (job.run.root / "hold").touch()
        with runtime.start(job) as wait:
            lock.close()
            wait_until(lambda: wait(0) is not None or (job.run.root / "output").exists())
            assert wait(0) is None and is_locked(tmp_path / "lock")
            (keeper,) = set(psutil.Process().children()) - set(before)
            processes = [keeper, *keeper.children(recursive=True)]
            if victim != "nobody":
                (keeper if victim == "keeper" else keeper.children()[0]).kill()
                assert wait(120) in (-9, 137) and not is_locked(tmp_path / "lock")
    assert len(processes) >= 4 and not any(map(is_alive, processes)) and not is_locked(tmp_path / "lock")


@pytest.mark.slow
@pytest.mark.parametrize("exit_code", [0, 1])
def test_gpus_are_isolated_only_if_nvccli_works(launch, opened, tmp_path, monkeypatch, exit_code):
    if must_unpack():
        pytest.skip("needs /dev/fuse, as an unpacked image is never run with --nvccli")
    seen = tmp_path / "seen"
    put_on_path(monkeypatch, tmp_path / "bin" / "nvidia-container-cli", f'echo "$@" > {seen}; exit {exit_code}')
    monkeypatch.setenv("NVIDIA_VISIBLE_DEVICES", "all")
    runtime, job, chosen = opened(GPUS), launch(uuid_of(1), uuid_of(3)), f"{uuid_of(1)},{uuid_of(3)}"
    assert "--device" not in seen.read_text()
    with runtime.start(job) as wait:
        assert wait(120) == 7
    assert f"env CUDA_VISIBLE_DEVICES={chosen}\n" in job.run.log.read_text()
    assert (f"--device={chosen} " in seen.read_text()) == (exit_code == 0)
    assert runtime.describe()["gpu_isolation"] == ("environment" if exit_code else "devices")


@pytest.mark.slow
@pytest.mark.parametrize(("limit", "words"), [("user", "user namespaces"), ("net", "a network namespace")])
def test_a_host_that_forbids_a_namespace_is_explained_before_anything_is_built(tmp_path, limit, words):
    needs_apptainer()
    if subprocess.run(["unshare", "--map-root-user", "true"], capture_output=True).returncode:
        pytest.skip("needs a user namespace, in which to lower the limit")
    # The limit is that of our own namespace. The inner one makes the command an ordinary user's.
    script = f'echo {int(limit == "user")} > /proc/sys/user/max_{limit}_namespaces && exec "$@"'
    inner = ["unshare", "--map-user=65534", "--map-group=65534"]
    command = ["unshare", "--map-root-user", "sh", "-c", script, "sh", *inner, *COMMAND]
    said = scorewright("train", "rm", "--runtime", "apptainer", command=command, cwd=tmp_path, expect=3).stderr
    assert words in said and "administrator" in said and not (tmp_path / "runs").exists()


@pytest.mark.slow
def test_a_registry_that_refuses_leaves_nothing_in_the_cache(tmp_path):
    needs_apptainer()
    with socket.socket() as registry:  # ours, and it refuses every connection
        registry.bind(("127.0.0.1", 0))
        base = f"127.0.0.1:{registry.getsockname()[1]}/base:1@sha256:{'0' * 64}"
        env = {"SCOREWRIGHT_BASE_IMAGE": base, "SCOREWRIGHT_CACHE": tmp_path}
        said = scorewright("image", "--runtime", "apptainer", env=env, expect=1).stderr
    assert "connection refused" in said and "make base-image" in said
    assert [path for path in (tmp_path / "images").iterdir() if path.suffix != ".lock"] == []


@pytest.mark.slow
def test_a_bad_image_is_refused(opened, awkward):
    image = awkward / "probe.sif"
    image.write_bytes(image.read_bytes()[:40000])
    with pytest.raises(RunFailed) as raised:
        opened()
    assert raised.value.cause in ("no_python_in_image", "image_not_built")
    image.write_text("not an image")
    with refused("not_sif"):
        opened()


def test_without_a_usable_apptainer_only_a_replay_falls_back(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with refused("no_apptainer", kind=RuntimeUnavailable):
        check_runtime("apptainer", False, None)
    assert [choice_for_replay("auto", name) for name in ("apptainer", "docker", "venv")] == ["auto", "auto", "venv"]
    put_on_path(monkeypatch, tmp_path / "apptainer", "echo apptainer version 1.0.3-1.el8")
    with refused("apptainer_too_old", "1.0.3-1.el8", kind=NoResources):
        check_runtime("apptainer", False, None)
    put_on_path(monkeypatch, tmp_path / "apptainer", "echo apptainer version 1.10.0")
    assert choice_for_replay("auto", "apptainer") == "apptainer"
    runtime, _ = open_runtime("auto", False, DEFAULT_STACK, GPUS, stage_source(tmp_path / "source"), PlainReporter())
    assert (runtime.name, runtime.describe()["gpu_isolation"]) == ("venv", "environment")


def test_the_definition_has_the_dockerfiles_steps_and_every_stacks_lock():
    steps = package_steps(ROOT / "Dockerfile")
    assert steps.files == {
        "/opt/locks/bootstrap.txt": "pins/bootstrap.txt",
        "/opt/locks/build.txt": "pins/build.txt",
        "/opt/locks/runtime.txt": "pins/runtime.txt",
        "/opt/locks/transformers-5.txt": "pins/transformers-5.txt",
    }
    dockerfile = " ".join((ROOT / "Dockerfile").read_text().replace("\\\n", "").split())
    assert len(steps.commands) == dockerfile.count(" RUN ") and all(
        f"RUN {each} " in dockerfile for each in steps.commands
    )
    assert steps.sections().count("--require-hashes") == 3
    header = Base("host:5000/cuda:12.8@sha256:ab").header(ROOT)
    assert header == "Bootstrap: docker\nFrom: host:5000/cuda@sha256:ab\n"


def test_the_base_the_locks_and_the_steps_name_an_image_and_the_source_does_not(tmp_path):
    source = stage_source(tmp_path).folder
    keys = [_key(Base("other"), source), _key(Base("base"), source)]
    for name in ("pins/runtime.txt", "pins/build.txt", "Dockerfile", "trainer/__main__.py"):
        with (source / name).open("a") as file:
            file.write("RUN true\n")
        keys.append(_key(Base("base"), source))
    assert len(set(keys[:-1])) == 5 and keys[-1] == keys[-2]


def test_an_image_is_hashed_again_only_when_it_changes(tmp_path, monkeypatch):
    hashed, image = [], tmp_path / "image.sif"
    monkeypatch.setattr(digests, "sha256_of_file", lambda path: hashed.append(path) or sha256(path))
    for content in ("one", "other"):
        image.write_text(content)
        assert digests.remembered_sha256(image) == digests.remembered_sha256(image) == sha256(image)
    assert len(hashed) == 2


def test_an_ordinary_users_slurm_job_runs_an_unpacked_image_unless_told_not_to(monkeypatch):
    monkeypatch.setattr(os, "getuid", lambda: 1234)
    monkeypatch.setattr(os, "access", lambda path, mode: True)
    assert not must_unpack()
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    assert must_unpack()
    monkeypatch.setenv("SCOREWRIGHT_UNPACK", "0")
    assert not must_unpack()
