"""Through the real pynvml, over a stand-in for the driver's library."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from harness.launch.gpus import holder_of, try_lock
from tests.support.command import finish, scorewright, start
from tests.support.errors import assert_refused
from tests.support.nvml import uuid_of

HOLD = """
import pathlib, sys
from harness.launch.gpus import GpuRequirements
from harness.launch.gpus import reserve
from harness.report.reporter import EventReporter
from core.base.errors import NoResources
print("ready", flush=True)
input()
try:
    wanted = GpuRequirements(int(sys.argv[1]), preferred=tuple(sys.argv[2:]))
    with reserve(wanted, "wait" in sys.argv, EventReporter(pathlib.Path("/dev/null"))) as held:
        print(*[gpu.index for gpu in held.gpus], flush=True)
        sys.stdin.read()
except NoResources:
    print("refused", flush=True)
"""


@pytest.fixture
def holders(nvml):
    """Starts processes that all try to reserve at the same moment, and hold what they get."""
    started = []

    def race(count, *arguments):
        settings = {name: str(value) for name, value in (os.environ | nvml.env).items() if value is not None}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        racers = [
            subprocess.Popen([sys.executable, "-c", HOLD, *arguments], env=settings, **pipes) for _ in range(count)
        ]
        started.extend(racers)
        assert [racer.stdout.readline() for racer in racers] == ["ready\n"] * count
        for racer in racers:
            print(file=racer.stdin, flush=True)
        return racers

    yield race
    for process in started:
        process.kill()
        process.communicate()


def listed(env):
    return json.loads(scorewright("gpus", "--json", env=env).stdout)


def test_each_gpu_is_judged_and_explained(nvml):
    cases = [
        ({}, "idle", "0 MiB"),
        ({"used": 100}, "idle", "100 MiB"),
        ({"used": 101}, "busy", "101 MiB"),
        ({"pid": os.getpid()}, "busy", f"pid {os.getpid()}"),
        ({"lost": 1}, "unknown", "lost"),
        ({"lost": 2}, "unknown", "permission"),
        ({"mode": 2}, "unknown", "prohibited"),
        ({"mig": 1}, "unknown", "MIG"),
        ({"ecc": 3}, "unknown", "ECC"),
        ({"major": 6}, "unknown", "capability 6.0"),
        ({"total": 0}, "unknown", "no memory figures"),
    ]
    found = listed(nvml.has(*(gpu for gpu, _, _ in cases)))
    for index, (gpu, (_, state, words)) in enumerate(zip(found, cases, strict=True)):
        assert (gpu["index"], gpu["state"]) == (index, state) and words in gpu["reason"]
    assert found[0]["uuid"] == uuid_of(0)


def test_an_old_or_missing_driver_is_explained(nvml):
    assert "too old" in listed(nvml.has({}, driver="470.82.01"))[0]["reason"]
    nvml.file.unlink()
    assert "not loaded" in scorewright("gpus", env=nvml.env).stdout


@pytest.mark.parametrize(
    ("settings", "idle"),
    [
        ({"CUDA_VISIBLE_DEVICES": f"2, {uuid_of(0)[:8]}"}, [0, 2]),
        ({"CUDA_VISIBLE_DEVICES": "1,-1,2"}, [1]),
        ({"CUDA_VISIBLE_DEVICES": ""}, []),
        ({"SLURM_JOB_ID": "1"}, []),
    ],
)
def test_only_visible_gpus_are_offered(nvml, settings, idle):
    assert [gpu["index"] for gpu in listed(nvml.has({}, {}, {}) | settings) if gpu["state"] == "idle"] == idle


def test_the_best_connected_idle_set_is_taken(nvml, holders):
    nvml.has({"island": 0}, {"island": 0, "used": 101}, {"island": 1}, {"island": 2}, {"island": 1})
    assert holders(1, "2")[0].stdout.readline() == "2 4\n"


def test_a_resumed_run_prefers_its_own_gpus(nvml, holders):
    nvml.has({"island": 0}, {"island": 0}, {"island": 1}, {"island": 2})
    assert holders(1, "2", uuid_of(2), uuid_of(3))[0].stdout.readline() == "2 3\n"
    assert holders(1, "2", uuid_of(2), uuid_of(3))[0].stdout.readline() == "0 1\n"


def test_eight_launches_racing_for_four_gpus_never_share_one(nvml, holders):
    nvml.has({}, {}, {}, {})
    assert sorted(racer.stdout.readline().strip() for racer in holders(8, "1")) == [*"0123", *["refused"] * 4]


def test_a_killed_holder_leaves_nothing_stale_and_a_waiting_run_takes_over(nvml, holders):
    env = nvml.has({})
    (first,) = holders(1, "1")
    assert first.stdout.readline() == "0\n"
    assert f"pid {first.pid}" in listed(env)[0]["reason"]
    (second,) = holders(1, "1", "wait")
    assert second.stdout.readline().startswith("Waiting") and "reserved by" in second.stdout.readline()
    first.kill()
    assert second.stdout.readline() == "0\n"


@pytest.mark.skipif(os.getuid() != 0, reason="needs root, to act as two users")
def test_locks_hold_between_users_whatever_their_umask(monkeypatch):
    def as_user(uid, action):
        os.seteuid(uid)
        umask = os.umask(0o077)
        try:
            return action()
        finally:
            os.umask(umask)
            os.seteuid(0)

    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        Path(folder).chmod(0o1777)
        monkeypatch.setenv("SCOREWRIGHT_LOCK_DIR", f"{folder}/locks")
        held = as_user(12345, lambda: try_lock("GPU-a"))
        assert as_user(23456, lambda: try_lock("GPU-a")) is None
        assert as_user(23456, lambda: holder_of("GPU-a"))
        os.close(held)
        for uuid in ("GPU-a", "GPU-b"):
            os.close(as_user(23456, lambda uuid=uuid: try_lock(uuid)))


@pytest.mark.parametrize(
    ("gpus", "arguments", "code", "cause", "places"),
    [
        ([{"used": 101}, {}], ["--gpu-ids", "0"], 3, "gpus_busy", ["GPU 0: 101 MiB used"]),
        ([{"used": 101}, {}], ["--gpus", "2"], 3, "gpus_busy", ["--wait"]),
        ([{}], ["--gpus", "2", "--wait"], 3, "too_few_gpus", ["--gpus"]),
        ([{"major": 7}], ["--gpus", "1", "train.precision=bf16"], 3, "too_few_gpus", ["train.precision=fp32"]),
        ([], ["--recipe", "llava-1.5-7b"], 3, "no_gpus", []),
        ([{}], ["--gpu-ids", "5"], 2, "no_such_gpu", ["--gpu-ids"]),
        ([{}], ["--gpu-ids", ""], 2, "no_such_gpu", ["--gpu-ids"]),
        ([{}], ["--gpus", "1", "--cpu-ranks", "1"], 2, "several_device_flags", []),
    ],
)
def test_a_run_that_cannot_have_its_gpus_is_refused_with_nothing_made(
    nvml, tmp_path, gpus, arguments, code, cause, places
):
    done = finish(start("train", "rm", *arguments, "--json", cwd=tmp_path, env=nvml.has(*gpus)), expect=code)
    assert_refused(done, cause, *places)
    assert not (tmp_path / "runs").exists()
