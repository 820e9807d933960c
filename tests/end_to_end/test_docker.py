"""The real image. Its first build takes minutes, so these are slow tests."""

import json
import os
import shutil
import signal
import subprocess

import pytest

from harness.host.paths import PINS
from harness.host.source import stage_source
from harness.runtimes.docker.image import find_image
from tests.end_to_end.test_rank_counts import start_nodes
from tests.support import rl
from tests.support.command import (
    ROOT,
    USERS_ENVIRONMENT,
    environment,
    evaluation_of,
    finish,
    lines_of,
    record_of,
    scorewright,
    start,
    steps_done,
    users,
    weights_of,
    write_lines,
)
from tests.support.engines import hosts_engine
from tests.support.errors import assert_refused
from tests.support.faults import (
    SHARDED,
    kill_everything,
    newest_checkpoint,
    rename_while_it_trains,
    wait_for_step,
    wait_until_dead,
)
from tests.support.outside import SHIPPED, rewards_python
from tests.support.serving import serving

pytestmark = pytest.mark.slow
LOCAL_BASE = "scorewright-base:bookworm"
ON_THE_OTHER_STACK = ["model.stack=transformers-5", "train.max_steps=3"]


@pytest.fixture(scope="module")
def docker():
    """The environment in which the command uses the host's engine. Nothing is pulled."""
    client = hosts_engine()
    choices = [USERS_ENVIRONMENT.get("SCOREWRIGHT_BASE_IMAGE"), (PINS / "base-image").read_text().strip(), LOCAL_BASE]
    base = next((name for name in choices if name and find_image(client, name)), None)
    env = users("DOCKER_HOST") | {"SCOREWRIGHT_BASE_IMAGE": base or LOCAL_BASE}
    if base is None and subprocess.run(["make", "-C", ROOT, "base-image"], env=environment(env)).returncode:
        pytest.skip("needs a base image: pull the pinned one, or run `make base-image` as root")
    scorewright("image", env=env)
    return env


def containers_of(run):
    ours = hosts_engine().api.containers(all=True, filters={"label": "scorewright.stage"})
    return [each["Id"] for each in ours if any(mount["Source"] == str(run) for mount in each["Mounts"])]


@pytest.fixture(scope="module")
def in_docker(docker, command, tmp_path_factory):
    run = tmp_path_factory.mktemp("docker") / "a b:c,d"
    scorewright(*command, "--out", run, env=docker)
    return run


def test_auto_takes_docker_and_records_the_image(in_docker):
    runtime = record_of(in_docker)["legs"][0]["nodes"][0]["runtime"]
    assert runtime["engine"] and runtime["image"].keys() == {"tag", "id", "digests", "layers"}
    assert (runtime["name"], runtime["image"]["id"]) == (
        "docker",
        hosts_engine().images.get(runtime["image"]["tag"]).id,
    )
    assert not containers_of(in_docker)


def test_ctrl_c_saves_and_leaves_no_container_and_the_run_resumes_to_the_same_bits(
    docker, command, in_docker, tmp_path
):
    run = tmp_path / "run"
    process = start(*command, "--out", run, env=docker)
    wait_for_step(run, 25, process)
    process.send_signal(signal.SIGINT)
    finish(process, expect=130)
    assert newest_checkpoint(run).name == f"step-{steps_done(run)}" and not containers_of(run)
    assert_refused(
        scorewright("resume", run, "--runtime", "venv", "--json", expect=2),
        "changed_environment",
        "runtime was docker, and is venv",
    )
    scorewright("resume", run, env=docker)
    assert weights_of(run) == weights_of(in_docker)


def test_a_run_in_the_image_goes_on_when_its_folder_is_renamed(docker, command, in_docker, tmp_path):
    process = start(*command, "--out", tmp_path / "run", env=docker)
    run = rename_while_it_trains(tmp_path / "run", process)
    finish(process)
    assert weights_of(run) == weights_of(in_docker) and record_of(run)["status"] == "finished"


def test_the_image_has_the_infiniband_libraries_that_nccl_loads(docker):
    program = "import ctypes, os; ctypes.CDLL('libibverbs.so.1'); print(*os.listdir('/etc/libibverbs.d'))"
    tag = scorewright("image", env=docker).stdout.strip()
    said = hosts_engine().containers.run(tag, ["-c", program], entrypoint="python", network_mode="none", remove=True)
    assert b"mlx5.driver" in said


def test_triton_can_build_and_load_a_launcher_in_a_read_only_container(docker):
    program = (
        "from triton.runtime.build import compile_module_from_src as build; print(build('#include <Python.h>\\n"
        'static PyModuleDef own = {PyModuleDef_HEAD_INIT, "built"};'
        "PyMODINIT_FUNC PyInit_built(void) { return PyModule_Create(&own); }', 'built').__name__)"
    )
    tag = scorewright("image", env=docker).stdout.strip()
    limits = {"read_only": True, "user": 1000, "tmpfs": {"/tmp": "exec,mode=1777"}, "environment": {"HOME": "/tmp"}}
    said = hosts_engine().containers.run(
        tag, ["-c", program], entrypoint="python", network_mode="none", remove=True, **limits
    )
    assert said.strip() == b"built"


def test_the_same_image_has_the_other_stack_and_gives_the_bits_of_its_venv(docker, command, in_docker, tmp_path):
    for runtime in ("docker", "venv"):
        scorewright(*command, *ON_THE_OTHER_STACK, "--runtime", runtime, "--out", tmp_path / runtime, env=docker)
    assert weights_of(tmp_path / "docker") == weights_of(tmp_path / "venv")
    node, other = (record_of(run)["legs"][0]["nodes"][0] for run in (tmp_path / "docker", in_docker))
    assert node["observed"][0]["packages"]["transformers"] == "5.27.1"
    assert node["runtime"]["image"] == other["runtime"]["image"]
    files = [f"/opt/{venv}/lib/python3*/site-packages/torch/lib/libtorch_cuda.so" for venv in ("venv", "venv-5")]
    script = ["-c", f"realpath {' '.join(files)}"]
    said = hosts_engine().containers.run(
        node["runtime"]["image"]["id"], script, entrypoint="sh", network_mode="none", remove=True
    )
    assert said.split()[0] == said.split()[1]


def test_a_run_replays_in_the_image(docker, in_docker):
    assert scorewright("replay", in_docker, "--from-step", 160, env=docker).stdout.startswith("identical")


def test_a_server_in_the_image_is_published_on_loopback_alone(docker, in_docker):
    with serving(in_docker, env=docker) as client:
        assert isinstance(client.post("/v1/score", json={"prompt": "Q", "response": "R"}).json()["score"], float)
        ours = hosts_engine().api.containers(filters={"label": "scorewright.stage=serve"})
        ports = [port for each in ours for port in each["Ports"] if port.get("PublicPort") == client.base_url.port]
        assert [port["IP"] for port in ports] == ["127.0.0.1"]


def test_two_containers_as_two_nodes_give_the_bits_of_two_ranks(docker, command, in_docker, tmp_path):
    for node in start_nodes(command, tmp_path / "run", [], [], env=docker):
        finish(node)
    assert weights_of(tmp_path / "run") == weights_of(in_docker)


def test_so_they_do_with_sharded_weights(docker, command, tmp_path):
    scorewright(*command, SHARDED, "--out", tmp_path / "one", env=docker)
    for node in start_nodes([*command, SHARDED], tmp_path / "two", [], [], env=docker):
        finish(node)
    assert weights_of(tmp_path / "two") == weights_of(tmp_path / "one")


def test_when_one_node_is_killed_the_other_ends_with_a_clear_error(docker, command, tmp_path):
    run = tmp_path / "run"
    first, second = start_nodes([*command, "train.epochs=100"], run, [], [], env=docker)
    wait_for_step(run, 5, first)
    kill_everything(run, second, node=1)
    assert "node 1 has been silent for 30 s" in finish(first, expect=1).stderr
    wait_until_dead(run)
    assert record_of(run)["status"] == "failed" and not containers_of(run)


def test_compose_up_trains_tiny_for_the_projects_owner(docker, tmp_path):
    plugin = subprocess.run(["docker", "compose", "version"], capture_output=True).returncode == 0
    if not plugin and not shutil.which("docker-compose"):
        pytest.skip("needs Docker Compose")
    compose = [
        *(["docker", "compose"] if plugin else ["docker-compose"]),
        "--project-name",
        f"scorewright-test-{os.getpid()}",
    ]
    project = stage_source(tmp_path / "project").folder
    for name in ("docker-compose.yml", ".dockerignore"):
        shutil.copy(ROOT / name, project)
    if os.getuid() == 0:
        os.chown(project, 1234, 1234)
    options = {"cwd": project, "env": environment(docker | {"PYTHONPATH": None})}
    try:
        subprocess.run([*compose, "up", "--exit-code-from", "train"], check=True, **options)
        other = ["train", "cm", "--recipe", "tiny", *ON_THE_OTHER_STACK, "--out", "runs/other"]
        subprocess.run([*compose, "run", "--rm", "-T", "train", *other], check=True, **options)
    finally:
        subprocess.run([*compose, "down", "--rmi", "local"], **options)
    assert (
        record_of(project / "runs" / "other")["legs"][0]["nodes"][0]["observed"][0]["packages"]["transformers"]
        == "5.27.1"
    )
    (run,) = project.glob("runs/*/rm")
    assert evaluation_of(run)["accuracy"] >= 0.95
    assert {path.stat().st_uid for path in run.parents[1].rglob("*")} == {project.stat().st_uid}
    assert "/project" not in json.dumps(record_of(run))


def test_trls_functions_and_math_verify_reward_a_trainer_in_a_container(docker, models, tmp_path):
    keys, file = rl.experiment(models, tmp_path, policy="llama", scorers=()), tmp_path / "shipped.py"
    file.write_text(SHIPPED + "\ndef sevens(solution_str):\n    return float(verify(parse('7'), parse('7.0')))\n")
    answers = {"solution": "$7$", "data_source": "math", "reward_model": {"ground_truth": "$7$"}}
    write_lines(tmp_path / "train.jsonl", [row | answers for row in lines_of(tmp_path / "train.jsonl")])
    names = ["accuracy_reward", "reasoning_accuracy_reward", "think_format_reward", "compute_score", "sevens"]
    names += ["get_cosine_scaled_reward", "get_repetition_penalty_reward", "get_soft_overlong_punishment"]
    keys += [*(f"reward.mix.{name}.model={file}:{name}" for name in names), "compute.cpu_ranks=2"]
    for runtime in ("docker", "venv"):
        flags = "--out", tmp_path / runtime, "--runtime", runtime
        scorewright("train", "grpo", *keys, *flags, env=docker | {"SCOREWRIGHT_PYTHON": rewards_python()})
    first, expected = (lines_of(tmp_path / each / "metrics.jsonl")[0] for each in ("docker", "venv"))
    assert [first[f"reward/{name}"] for name in names] == [expected[f"reward/{name}"] for name in names]
    assert first["reward/sevens"] == 1 and first["reward/get_soft_overlong_punishment"] < 0 < first["grad_norm"]
