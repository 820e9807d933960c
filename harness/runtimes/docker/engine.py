"""The connection to the local Docker engine."""

import os
import shutil
from contextlib import closing

import docker
from docker import DockerClient

from harness.runtimes.base import RuntimeUnavailable

GPUS_LABEL = "scorewright.gpus"
USE_VENV = "Or use --runtime venv."


def connect(patience_seconds: int = 10) -> DockerClient:
    address = _engine_address()
    if not address.startswith("unix://"):
        raise RuntimeUnavailable(
            "the Docker engine is a remote one, which can see neither this host's files nor its GPUs.",
            f"Unset DOCKER_HOST, or run `docker context use default`. {USE_VENV}",
        )
    socket = address.removeprefix("unix://")
    if os.path.exists(socket) and not os.access(socket, os.R_OK | os.W_OK):  # noqa: PTH110 - never raises
        raise RuntimeUnavailable(
            "you have no permission to use the Docker engine.",
            f"Ask to join the group of {socket} and log in again, or set up rootless Docker. {USE_VENV}",
        )
    try:
        client = docker.DockerClient(address, timeout=patience_seconds)
    except (docker.errors.DockerException, OSError) as error:
        raise RuntimeUnavailable(
            "no Docker engine answers.", f"Install Docker, or start it: its socket should be {socket}. {USE_VENV}"
        ) from error
    client.api.timeout = 600  # unpacking or removing 8 GB is slow
    return client


def _engine_address() -> str:
    address = os.environ.get("DOCKER_HOST") or docker.ContextAPI.kwargs_from_context().get("base_url")
    return str(address or "unix:///var/run/docker.sock").removeprefix("http+")


def shows_toolkit(client: DockerClient) -> bool:
    """Whether the NVIDIA Container Toolkit is visible. The engine may still find it on its own PATH if not."""
    return bool(shutil.which("nvidia-container-runtime-hook")) or "nvidia" in (client.info().get("Runtimes") or {})


def gpus_of_live_containers() -> dict[str, str]:
    """Maps GPU UUIDs to the containers that use them. A container can outlive a killed supervisor and its locks."""
    try:
        with closing(connect(patience_seconds=2)) as client:
            client.api.timeout = 5
            containers = client.api.containers(filters={"label": GPUS_LABEL})
    except (RuntimeUnavailable, OSError):
        return {}
    return {
        uuid: f"the container {container['Id'][:12]}"
        for container in containers
        for uuid in container["Labels"][GPUS_LABEL].split(",")
    }
