"""The real image under Apptainer. Its first build takes minutes, so these are slow tests."""

import json
import shutil
import signal
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from platformdirs import user_cache_path

from harness.host.paths import DEFAULT_STACK
from harness.host.source import stage_source
from harness.report.terminal import PlainReporter
from harness.runtimes.base import is_path, pinned_base_image
from harness.runtimes.docker.image import find_image
from harness.runtimes.registry import open_runtime
from tests.end_to_end.test_docker import LOCAL_BASE, ON_THE_OTHER_STACK
from tests.end_to_end.test_rank_counts import start_nodes
from tests.support.command import (
    USERS_ENVIRONMENT,
    assert_valid_receipts,
    finish,
    record_of,
    scorewright,
    sha256,
    start,
    steps_done,
    users,
    wait_until,
    weights_of,
)
from tests.support.engines import hosts_engine, is_alive, needs_apptainer
from tests.support.faults import newest_checkpoint, rename_while_it_trains, supervisor_of, wait_for_step
from tests.support.serving import serving

pytestmark = pytest.mark.slow
APPTAINER = ("--runtime", "apptainer")
USERS_BASE = USERS_ENVIRONMENT.get("SCOREWRIGHT_BASE_IMAGE") or ""


def docker_settings():
    client = hosts_engine()
    names = [name for name in (USERS_BASE, pinned_base_image(), LOCAL_BASE) if name and not is_path(name)]
    if not (base := next((name for name in names if find_image(client, name)), None)):
        pytest.skip("needs a base image: pull the pinned one, or run `make base-image` as root")
    return users("DOCKER_HOST") | {"SCOREWRIGHT_BASE_IMAGE": base}


@pytest.fixture(scope="module")
def apptainer(tmp_path_factory):
    """The environment in which the command finds the image. Like Docker's, it is kept for the next time."""
    needs_apptainer()
    images = Path(USERS_ENVIRONMENT.get("SCOREWRIGHT_CACHE") or user_cache_path("scorewright")).absolute() / "images"
    env = {"SCOREWRIGHT_BASE_IMAGE": USERS_BASE} if is_path(USERS_BASE) else docker_settings()
    env["SCOREWRIGHT_CACHE"] = tmp_path_factory.mktemp("cache")
    images.mkdir(parents=True, exist_ok=True)
    (env["SCOREWRIGHT_CACHE"] / "images").symlink_to(images)
    build_image(env)
    return env


def build_image(env):
    process = start("image", *APPTAINER, env=env)
    stdout, stderr = process.communicate(timeout=3600)
    if "root lacks some here" in stderr:
        pytest.skip("needs an ordinary user, or a root with every capability")
    assert process.returncode == 0, stderr
    return Path(stdout.strip())


def test_the_image_has_the_other_stack_too(apptainer, command, tmp_path):
    for runtime in ("apptainer", "venv"):
        scorewright(*command, *ON_THE_OTHER_STACK, "--runtime", runtime, "--out", tmp_path / runtime, env=apptainer)
    assert weights_of(tmp_path / "apptainer") == weights_of(tmp_path / "venv")
    assert (
        record_of(tmp_path / "apptainer")["legs"][0]["nodes"][0]["observed"][0]["packages"]["transformers"] == "5.27.1"
    )


def runtime_of(run, attempt=0):
    return record_of(run)["legs"][attempt]["nodes"][0]["runtime"]


def everything_under(run):
    supervisor = supervisor_of(run)
    return [supervisor, *supervisor.children(recursive=True)]


def train_tiny(run, runtime, env):
    scorewright("train", "rm", "--recipe", "tiny", "--runtime", runtime, "--out", run, env=env)
    assert runtime_of(run)["name"] == runtime
    assert_valid_receipts(run)
    return weights_of(run)


@pytest.fixture(scope="module")
def tiny_weights(tmp_path_factory):
    return train_tiny(tmp_path_factory.mktemp("tiny") / "run", "venv", None)


def test_tiny_gives_the_same_weights_under_apptainer_docker_and_venv(apptainer, tiny_weights, tmp_path):
    run = tmp_path / "a b:c,d\"e'$(f)"
    assert train_tiny(run, "apptainer", apptainer) == tiny_weights
    runtime = runtime_of(run)
    assert runtime["image"] == {"id": f"sha256:{sha256(build_image(apptainer))}"}
    assert runtime["engine"] and runtime["base_image"] and runtime["gpu_isolation"] is None
    assert train_tiny(tmp_path / "docker", "docker", docker_settings()) == tiny_weights


def test_a_node_with_no_engine_finds_the_image_and_doctor_and_plan_name_it(apptainer):
    image, env = str(build_image(apptainer)), apptainer | {"DOCKER_HOST": "unix:///nonexistent"}
    findings = {each["check"]: each for each in json.loads(scorewright("doctor", "--json", env=env).stdout)}
    assert (findings["apptainer"]["state"], findings["sif"]["detail"]) == ("ok", image)
    assert image in json.loads(scorewright("plan", "rm", *APPTAINER, "--json", env=env).stdout)["launch"]["runtime"]


def test_a_run_survives_every_kind_of_stop_and_a_rename_and_replays(apptainer, command, unbroken, tmp_path):
    run, env = tmp_path / "run", apptainer | {"SLURM_JOB_ID": "1"}

    def stop_at(step, arguments, stop, exit_code):
        process = start(*arguments, env=env)
        wait_for_step(run, step, process)
        processes = everything_under(run)
        stop(process, processes)
        finish(process, expect=exit_code)
        wait_until(lambda: not any(map(is_alive, processes)))

    def as_slurm_does(process, processes):
        for each in (process, *processes):
            with suppress(psutil.NoSuchProcess):
                each.terminate()

    stop_at(21, [*command, *APPTAINER, "--out", run], as_slurm_does, 4)
    assert newest_checkpoint(run).name == f"step-{steps_done(run)}"
    stop_at(steps_done(run) + 1, ["resume", run], lambda process, processes: processes[0].kill(), 1)
    assert newest_checkpoint(run).name == f"step-{steps_done(run)}"
    # A second Ctrl-C reaches the supervisor as SIGINT.
    stop_at(steps_done(run) + 1, ["resume", run], lambda _, processes: processes[0].send_signal(signal.SIGINT), 130)
    process = start("resume", run, env=env)
    run = rename_while_it_trains(run, process)
    finish(process)
    assert weights_of(run) == weights_of(unbroken) and runtime_of(run, -1)["name"] == "apptainer"
    replayed = scorewright("replay", run, "--from-step", 160, env=env)
    assert replayed.stdout.startswith("identical") and "the runtime was" not in replayed.stdout + replayed.stderr


def test_two_nodes_give_the_bits_of_two_ranks(apptainer, command, unbroken, tmp_path):
    for node in start_nodes([*command, *APPTAINER], tmp_path / "run", [], [], env=apptainer):
        finish(node)
    assert weights_of(tmp_path / "run") == weights_of(unbroken)


def test_a_server_listens_on_the_given_address_alone(apptainer, unbroken):
    with serving(unbroken, *APPTAINER, env=apptainer) as client:
        assert isinstance(client.post("/v1/score", json={"prompt": "Q", "response": "R"}).json()["score"], float)
        listening = [each.laddr for each in psutil.net_connections() if each.status == psutil.CONN_LISTEN]
        assert [address.ip for address in listening if address.port == client.base_url.port] == ["127.0.0.1"]


def test_an_image_built_with_no_engine_gives_the_same_weights(tiny_weights, tmp_path, request):
    needs_apptainer()
    if is_path(USERS_BASE):
        env = request.getfixturevalue("apptainer")
    else:
        base = hosts_engine().images.get(docker_settings()["SCOREWRIGHT_BASE_IMAGE"])
        with (tmp_path / "base.tar").open("wb") as file:
            file.writelines(base.save())
        env = {"SCOREWRIGHT_BASE_IMAGE": tmp_path / "base.tar", "SCOREWRIGHT_CACHE": tmp_path / "cache"}
        request.addfinalizer(lambda: shutil.rmtree(tmp_path / "cache", ignore_errors=True))
    build_image(env)
    assert train_tiny(tmp_path / "run", "apptainer", env) == tiny_weights
    assert runtime_of(tmp_path / "run")["base_image"].startswith("sha256:")


@pytest.mark.parametrize("name", ["apptainer", "docker"])
def test_a_saved_image_trains_with_no_base(name, tiny_weights, tmp_path, request, monkeypatch):
    env = request.getfixturevalue("apptainer") if name == "apptainer" else docker_settings()
    for variable, value in env.items():
        monkeypatch.setenv(variable, str(value or ""))
    runtime, _ = open_runtime(name, False, DEFAULT_STACK, None, stage_source(tmp_path / "source"), PlainReporter())
    saved = tmp_path / runtime.image_file
    request.addfinalizer(lambda: saved.unlink(missing_ok=True))
    runtime.save_image(saved)
    assert saved.stat().st_size == pytest.approx(runtime.image_bytes(), rel=0.05)
    selecting = runtime.load_image(saved) | {"SCOREWRIGHT_BASE_IMAGE": tmp_path / "missing.tar"}
    assert train_tiny(tmp_path / "run", name, selecting) == tiny_weights
    recorded = runtime_of(tmp_path / "run")
    assert (recorded["base_image"], recorded["image"]["id"]) == (None, runtime.describe()["image"]["id"])
    assert str(tmp_path) not in json.dumps(record_of(tmp_path / "run"))
