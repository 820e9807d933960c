"""The runtime that runs each stage in a Docker container."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path
from typing import Any

from docker import DockerClient

from core.base.errors import NoResources
from harness.console.reporter import Reporter
from harness.console.units import byte_size
from harness.host.machine import free_disk
from harness.host.source import StagedSource, digest_of, source_files
from harness.runtimes.base import RUNTIME_BYTES, Finding, GpuHost, ImageRuntime, RuntimeUnavailable, Wait
from harness.runtimes.docker.archive import load_archive, save_archive
from harness.runtimes.docker.container import run_container
from harness.runtimes.docker.cuda_base import driver_refusal
from harness.runtimes.docker.engine import USE_VENV, connect, gpus_of_live_containers, shows_toolkit
from harness.runtimes.docker.image import ensure_image, find_image, find_ready_image, image_tag
from harness.runtimes.image_settings import BASE_IMAGE, READY_IMAGE, base_image, is_path, ready_image
from harness.runtimes.launch import Launch


class DockerRuntime(ImageRuntime):
    name = "docker"
    image_file = "image.tar"
    _image_id: str
    _mounted_source: Path | None = None
    """For a ready-made image, the staged source that hides the image's own."""

    @cached_property
    def client(self) -> DockerClient:
        return connect()

    def check_available(self, gpus: GpuHost | None, is_automatic: bool) -> None:
        if is_automatic and "SLURM_JOB_ID" in os.environ:
            raise RuntimeUnavailable("this is a Slurm job, and a container would escape its limits.")
        super().check_available(gpus, is_automatic)
        self.client = connect()
        _refuse_path()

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
        try:
            _refuse_path()
            if ready := ready_image():
                find_ready_image(self.client, ready)
                return Finding("image", "ok", f"{ready}, from {READY_IMAGE}")
        except NoResources as error:
            return Finding(
                "image", "note" if isinstance(error, RuntimeUnavailable) else "problem", error.problem, error.hint
            )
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
        image = ready_image() or self._built_tag() or f"an image to be built on {base_image().partition('@')[0]}"
        return f"docker, {image}; read-only, as your user, with {'the host' if has_network else 'no'} network"

    def _built_tag(self) -> str | None:
        tag = image_tag(self.client, digest_of(source_files()))
        return tag if tag and find_image(self.client, tag) else None

    def build(self, source: StagedSource, gpus: GpuHost | None, reporter: Reporter) -> None:
        if gpus and not shows_toolkit(self.client):  # warn before any wait for GPUs, which can last hours
            reporter.note(f"warning: no NVIDIA Container Toolkit was found. Install it before the launch. {USE_VENV}")
        self.gpu_isolation = "devices" if gpus else None
        if ready := ready_image():
            self.image, self._mounted_source = ready, source.folder
            self._image_id = str(find_ready_image(self.client, ready).id)
        else:
            self.image = ensure_image(self.client, source, reporter)
            self._image_id = str(self.client.images.get(self.image).id)

    def describe(self) -> dict[str, Any]:
        image = self.client.images.get(self._image_id).attrs
        return {
            "engine": self.client.version()["Version"],
            "base_image": None if ready_image() else base_image(),
            "gpu_isolation": self.gpu_isolation,
            "image": {
                "tag": self.image,
                "id": image["Id"],
                "digests": image.get("RepoDigests") or [],
                "layers": image["RootFS"]["Layers"],
            },
        }

    def start(self, launch: Launch) -> AbstractContextManager[Wait]:
        return run_container(self.client, self._image_id, self.stack, launch, self._mounted_source)

    def has_image(self) -> bool:
        return bool(ready_image() or self._built_tag())

    def image_bytes(self) -> int:
        return int(self.client.images.get(self._image_id).attrs["Size"])

    def save_image(self, path: Path) -> None:
        save_archive(self.client, self._image_id, path)

    def load_image(self, path: Path) -> dict[str, str]:
        return {READY_IMAGE: load_archive(self.client, path)}

    def listen_host(self, published_host: str) -> str:
        return "0.0.0.0"  # inside the container; the engine publishes the port on the given address only

    def gpus_in_use(self) -> dict[str, str]:
        return gpus_of_live_containers()


def _refuse_path() -> None:
    if is_path(ready_image() or base_image()):
        variable = READY_IMAGE if ready_image() else BASE_IMAGE
        raise RuntimeUnavailable(
            f"{variable} names a file or folder, which only Apptainer can use.",
            f"Use --runtime apptainer, or set {variable} to a Docker image.",
        )
