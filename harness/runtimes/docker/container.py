"""Runs one stage in a container that is read-only, unprivileged and given only its own GPUs."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from docker import DockerClient
from docker.errors import APIError
from docker.types import DeviceRequest, Mount, Ulimit

from core.base.errors import NoResources, RunFailed, ScorewrightError
from harness.host.stacks import Stack
from harness.runtimes.base import Wait
from harness.runtimes.docker.engine import GPUS_LABEL, USE_VENV
from harness.runtimes.launch import Launch
from harness.runtimes.mounts import INFINIBAND, INPUTS, RUN, SOURCE, binds_of

Result = TypeVar("Result")


@contextmanager
def run_container(
    client: DockerClient, image: str, stack: Stack, launch: Launch, source: Path | None = None
) -> Iterator[Wait]:
    """`source` is a folder to mount over the image's own source."""
    options = container_options(launch, stack, client.info().get("SecurityOptions") or [], source)
    try:
        container = client.containers.create(image, **options)
    except APIError as error:
        raise _explain(error) from error
    # The engine removes the container itself, so that none remains even if this process is killed.
    # Removal discards the exit code, so start waiting before the container starts.
    ending = _in_background(lambda: int(container.wait(condition="removed")["StatusCode"]))

    def wait(seconds: float) -> int | None:
        try:
            exit_code = ending.result(seconds)
        except TimeoutError:
            return None
        except OSError as error:
            raise RunFailed("the Docker engine went away during the run.", "See its log.") from error
        futures.wait([copying], timeout=10)
        return exit_code

    try:
        output = container.attach(stream=True, logs=True)
        copying = _in_background(lambda: _copy_to_log(output, launch.run.log))
        container.start()
        yield wait
    except APIError as error:
        raise _explain(error) from error
    finally:
        with suppress(OSError):  # it is already removed, or being removed
            container.remove(force=True)
        futures.wait([ending], timeout=60)


def _in_background(work: Callable[[], Result]) -> futures.Future[Result]:
    """Runs `work` in a daemon thread. An executor's thread would keep this process alive if the engine hung."""
    future: futures.Future[Result] = futures.Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def _copy_to_log(output: Iterable[bytes], path: Path) -> None:
    with path.open("ab", buffering=0) as log:
        for chunk in output:
            with suppress(OSError):  # on a full disk, keep reading: the container would block on its output
                log.write(chunk)


def container_options(
    launch: Launch, stack: Stack, engine_security: list[str], source: Path | None = None
) -> dict[str, Any]:
    # In a rootless engine, uid 0 maps to the calling user, and no other uid owns their files.
    is_rootless = "name=rootless" in engine_security
    options: dict[str, Any] = {
        "entrypoint": [stack.python_in_image],
        "command": launch.arguments(RUN, INPUTS, SOURCE, stack),
        "environment": launch.environment(Path("/tmp"), SOURCE),
        "use_config_proxy": False,  # it would copy proxy passwords into the container
        "user": "0:0" if is_rootless else f"{os.getuid()}:{os.getgid()}",
        "group_add": [] if is_rootless else [str(group) for group in os.getgroups()],
        "mounts": [
            Mount(str(bind.target), str(bind.source), "bind", read_only=not bind.is_writable)
            for bind in binds_of(launch, source)
        ],
        "tmpfs": {"/tmp": "exec,mode=1777"},
        "working_dir": "/tmp",
        "network_mode": "host" if launch.needs_network else "none",
        "read_only": True,
        "cap_drop": ["ALL"],
        "security_opt": ["no-new-privileges"],
        "init": True,
        "auto_remove": True,
        "shm_size": f"{1 + len(launch.gpu_uuids)}g",
        "labels": {"scorewright.stage": launch.stage},
    }
    if launch.published:
        options |= {"network_mode": "bridge", "ports": {f"{launch.published[1]}/tcp": launch.published}}
    if "name=userns" in engine_security:
        options["userns_mode"] = "host"
    # The engine can read an empty list of GPUs as all of them, so a CPU run makes no device request.
    if launch.gpu_uuids:
        request = DeviceRequest(driver="nvidia", device_ids=launch.gpu_uuids, capabilities=[["gpu"]])
        options["device_requests"] = [request]
        options["labels"][GPUS_LABEL] = ",".join(launch.gpu_uuids)
        if launch.needs_network and INFINIBAND.is_dir() and not is_rootless:
            options["devices"] = [str(INFINIBAND)]
            options["ulimits"] = [Ulimit(name="memlock", soft=-1, hard=-1)]
    return options


def _explain(error: APIError) -> ScorewrightError:
    explanation = str(error.explanation)
    if "could not select device driver" in explanation:
        return NoResources(
            "Docker cannot pass GPUs to a container, because the NVIDIA Container Toolkit is not installed.",
            f"Install nvidia-container-toolkit and restart Docker. {USE_VENV}",
        )
    if "unsatisfied condition: cuda" in explanation:
        return NoResources("the NVIDIA driver is older than the CUDA base image accepts.", f"Update it. {USE_VENV}")
    if "bind source path does not exist" in explanation:
        return NoResources(
            f"the Docker engine cannot see the run's files: {explanation}",
            f"It may be a confined snap, run outside this container, or lack access to a network folder. {USE_VENV}",
        )
    return RunFailed(f"the container could not be started: {explanation}", "Try --runtime venv.")
