"""What a container is really given, on real engines."""

import os

import pytest

from core.base.errors import NoResources
from harness.host.paths import DEFAULT_STACK
from harness.runtimes.base import RuntimeUnavailable
from harness.runtimes.docker.image import connect
from harness.runtimes.docker.runtime import container_options, run_container
from tests.support.command import scorewright, wait_until
from tests.support.engines import engine_at, hosts_engine, image_of, own_engine, report_of
from tests.support.errors import refused
from tests.support.nvml import uuid_of


def test_a_container_is_shut_in(probe, launch, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "secret")
    client, job = hosts_engine(), launch()
    with image_of(client, probe) as image:
        with run_container(client, image, DEFAULT_STACK, job) as wait:
            assert wait(120) == 7
        assert not client.containers.list(all=True, filters={"ancestor": image})
    report = report_of(job)
    assert {key: value for key, value in report.items() if key[:2] in ("r ", "a ")} == {
        "r /scorewright/inputs/model/weights": "yes",
        "a /scorewright/inputs/model/weights": "no",
        "a /scorewright/run/staged/new": "no",
        "a /scorewright/run/output": "yes",
        "a /new": "no",
        "r /opt/scorewright/Dockerfile": "no",
        "a /opt/scorewright/Dockerfile": "no",
        "r /leak": "no",
    }
    assert (job.run.root / "output").stat().st_uid == os.getuid()
    assert int(report["capabilities"], 16) == 0 and report["pid"] != "1" and int(report["shm_mib"]) >= 1024
    assert "net lo" in report and not any(key.startswith(("net eth", "net en")) for key in report)
    assert "secret" not in str(report) and report["env NVIDIA_VISIBLE_DEVICES"] == "void"


def test_the_hook_sees_exactly_the_chosen_gpus_and_a_live_container_reserves_them(probe, launch, nvml):
    job = launch(uuid_of(1), uuid_of(3))
    (job.run.root / "hold").touch()
    with own_engine(with_hook=True) as (address, seen), image_of(client := engine_at(address), probe) as image:
        with run_container(client, image, DEFAULT_STACK, job) as wait:
            wait_until(lambda: wait(0) is not None or (job.run.root / "output").exists())
            assert wait(0) is None, job.run.log.read_text()
            assert seen.read_text() == f"{uuid_of(1)},{uuid_of(3)}"
            listed = scorewright("gpus", env=nvml.has({}, {}, {}, {}) | {"DOCKER_HOST": address}).stdout.splitlines()
            assert ["reserved by the container" in line for line in listed[1:]] == [False, True, False, True]
        assert not client.containers.list(all=True)


def test_without_the_toolkit_the_user_is_told_and_no_container_remains(probe, launch):
    with own_engine(with_hook=False) as (address, _), image_of(client := engine_at(address), probe) as image:
        with (
            refused("no_container_toolkit", kind=NoResources),
            run_container(client, image, DEFAULT_STACK, launch(uuid_of(0))),
        ):
            pass
        assert not client.containers.list(all=True)


def test_the_container_runs_as_the_caller_which_is_uid_0_in_a_rootless_engine(launch, monkeypatch):
    monkeypatch.setattr(os, "getuid", lambda: 1234)
    assert container_options(launch(), DEFAULT_STACK, [])["user"] == f"1234:{os.getgid()}"
    assert container_options(launch(), DEFAULT_STACK, ["name=rootless"])["user"] == "0:0"
    assert "device_requests" not in container_options(launch(), DEFAULT_STACK, [])


@pytest.mark.parametrize(("address", "cause"), [("ssh://127.0.0.1", "remote_engine"), ("unix://{}/none", "no_engine")])
def test_an_unusable_engine_is_explained(monkeypatch, tmp_path, address, cause):
    monkeypatch.setenv("DOCKER_HOST", address.format(tmp_path))
    with refused(cause, kind=RuntimeUnavailable):
        connect()


def test_a_closed_engine_is_explained(monkeypatch, tmp_path):
    (tmp_path / "sock").touch(0o000)
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/sock")
    is_root = os.getuid() == 0
    try:
        if is_root:
            os.setreuid(12345, -1)
        with refused("engine_forbidden", kind=RuntimeUnavailable):
            connect()
    finally:
        if is_root:
            os.setreuid(0, -1)
