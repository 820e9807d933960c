"""The runtime that runs each stage in a Docker container."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path
from typing import Any

from docker import DockerClient

from harness.console.reporter import Reporter
from harness.console.units import byte_size
from harness.host.machine import free_disk
from harness.host.source import StagedSource, digest_of, source_files
from harness.runtimes.base import RUNTIME_BYTES, Finding, GpuHost, Runtime, RuntimeUnavailable, Wait
from harness.runtimes.docker.container import run_container
from harness.runtimes.docker.cuda_base import driver_refusal
from harness.runtimes.docker.engine import USE_VENV, connect, gpus_of_live_containers, shows_toolkit
from harness.runtimes.docker.image import base_image, ensure_image, find_image, image_tag
from harness.runtimes.launch import Launch


class DockerRuntime(Runtime):
    name = "docker"
    image: str

    @cached_property
    def client(self) -> DockerClient:
        return connect()

    def check_available(self, gpus: GpuHost | None, is_automatic: bool) -> None:
        if is_automatic and "SLURM_JOB_ID" in os.environ:
            raise RuntimeUnavailable("this is a Slurm job, and a container would escape its limits.")
        super().check_available(gpus, is_automatic)
        self.client = connect()

    def driver_refusal(self, gpus: GpuHost) -> RuntimeUnavailable | None:
        return driver_refusal(gpus)

    def examine(self, gpus: GpuHost | None) -> Iterator[Finding]:
        try:
            info = self.client.info()
        except RuntimeUnavailable as error:
            yield Finding("engine", "note", error.problem, error.hint)
            yield from (Finding(check, "note", "not checked, as there is no engine") for check in ("toolkit", "image"))
            return
        yield Finding("engine", "ok", f"Docker {info['ServerVersion']}")
        if shows_toolkit(self.client):
            yield Finding("toolkit", "ok", "the NVIDIA Container Toolkit is installed")
        else:
            hint = f"For GPUs, install nvidia-container-toolkit and restart Docker. {USE_VENV}"
            yield Finding("toolkit", "problem" if gpus else "note", "the NVIDIA Container Toolkit was not found", hint)
        yield self._examine_image(Path(info["DockerRootDir"]))

    def _examine_image(self, engine_folder: Path) -> Finding:
        if tag := self._built_tag():
            return Finding("image", "ok", tag)
        if engine_folder.exists() and (free := free_disk(engine_folder)) < RUNTIME_BYTES:
            detail = f"not built, and the engine's disk has only {byte_size(free)} free"
            return Finding("image", "problem", detail, f"Free {byte_size(RUNTIME_BYTES)} there. {USE_VENV}")
        if find_image(self.client, base_image()):
            return Finding("image", "note", "not built yet", "The first run builds it, or run `scorewright image`.")
        hint = "The first run pulls the base. With no registry, run `make base-image` and set SCOREWRIGHT_BASE_IMAGE."
        return Finding("image", "note", f"not built, and {base_image().partition('@')[0]} is not here", hint)

    def preview(self, has_network: bool) -> str:
        image = self._built_tag() or f"an image to be built on {base_image().partition('@')[0]}"
        return f"docker, {image}; read-only, as your user, with {'the host' if has_network else 'no'} network"

    def _built_tag(self) -> str | None:
        tag = image_tag(self.client, self.stack, digest_of(source_files()))
        return tag if tag and find_image(self.client, tag) else None

    def build(self, source: StagedSource, gpus: GpuHost | None, reporter: Reporter) -> None:
        if gpus and not shows_toolkit(self.client):  # warn before any wait for GPUs, which can last hours
            reporter.note(f"warning: no NVIDIA Container Toolkit was found. Install it before the launch. {USE_VENV}")
        self.image = ensure_image(self.client, self.stack, source, reporter)

    def describe(self) -> dict[str, Any]:
        image = self.client.images.get(self.image).attrs
        return {
            "engine": self.client.version()["Version"],
            "base_image": base_image(),
            "image": {
                "tag": self.image,
                "id": image["Id"],
                "digests": image.get("RepoDigests") or [],
                "layers": image["RootFS"]["Layers"],
            },
        }

    def start(self, launch: Launch) -> AbstractContextManager[Wait]:
        return run_container(self.client, self.image, self.stack, launch)

    def listen_host(self, published_host: str) -> str:
        return "0.0.0.0"  # inside the container; the engine publishes the port on the given address only

    def gpus_in_use(self) -> dict[str, str]:
        return gpus_of_live_containers()
