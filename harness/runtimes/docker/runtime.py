"""The runtime that runs each stage in a Docker container.

Reference: environment > Runtimes > Docker

The pinned CUDA image is built on first use, or by `make image`, and is tagged with a digest of its base and the source.

The training stack runs on driver 525 and later, but the CUDA base image requires 570. It also accepts the branches 535,
550, 560 and 565 on cards other than GeForce and TITAN. `doctor`, `plan` and `train` report an unsupported driver before
anything is built. In that case use another runtime, or set `SCOREWRIGHT_BASE_IMAGE=ubuntu:24.04`, which works because
the torch wheels include their own CUDA libraries.
"""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from docker import DockerClient
from docker.errors import APIError
from docker.types import DeviceRequest, Mount, Ulimit

from core.base.errors import NoResources, RunFailed, ScorewrightError
from harness.host.machine import free_disk
from harness.host.paths import OLDEST_DRIVER, Stack
from harness.host.source import StagedSource, digest_of, source_files
from harness.report.reporter import Reporter
from harness.report.terminal import byte_size
from harness.runtimes.base import (
    BASE_IMAGE,
    READY_IMAGE,
    RUNTIME_BYTES,
    Diagnosis,
    GpuHost,
    ImageRuntime,
    RuntimeUnavailable,
    Wait,
    base_image,
    is_path,
    pinned_base_image,
    ready_image,
)
from harness.runtimes.docker.image import (
    GPUS_LABEL,
    USE_VENV,
    connect,
    ensure_image,
    find_image,
    find_ready_image,
    gpus_of_live_containers,
    image_tag,
    load_archive,
    save_archive,
    shows_toolkit,
)
from harness.runtimes.launch import INFINIBAND, INPUTS, RUN, SOURCE, Launch, binds_of

Result = TypeVar("Result")
FIRST_DRIVER = 570
"""From the base image's NVIDIA_REQUIRE_CUDA."""
OLDER_BRANCHES = (535, 550, 560, 565)
"""Older driver branches that are also accepted, except on consumer cards."""
CONSUMER_BRANDS = ("GeForce", "TITAN")


@contextmanager
def run_container(
    client: DockerClient, image: str, stack: Stack, launch: Launch, source: Path | None = None
) -> Iterator[Wait]:
    """Runs one stage in a container that is read-only, unprivileged and given only its own GPUs.

    `source` is a folder to mount over the image's own source.
    """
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
            raise RunFailed(
                "the Docker engine went away during the run.", "See its log.", cause="engine_gone"
            ) from error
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
            cause="no_container_toolkit",
        )
    if "unsatisfied condition: cuda" in explanation:
        return NoResources(
            "the NVIDIA driver is older than the CUDA base image accepts.",
            f"Update it. {USE_VENV}",
            cause="driver_too_old",
        )
    if "bind source path does not exist" in explanation:
        return NoResources(
            f"the Docker engine cannot see the run's files: {explanation}",
            f"It may be a confined snap, run outside this container, or lack access to a network folder. {USE_VENV}",
            cause="files_not_visible",
        )
    return RunFailed(
        f"the container could not be started: {explanation}", "Try --runtime venv.", cause="container_not_started"
    )


def driver_refusal(host: GpuHost) -> RuntimeUnavailable | None:
    """Checks the driver against the pinned CUDA base image up front. NVIDIA's hook checks only at container start."""
    if not host.driver or ready_image() or base_image() != pinned_base_image():
        return None
    branch = int(host.driver.partition(".")[0])
    is_consumer = any(brand in name for name in host.gpu_names for brand in CONSUMER_BRANDS)
    if not OLDEST_DRIVER <= branch < FIRST_DRIVER or (branch in OLDER_BRANCHES and not is_consumer):
        return None
    where = " on a consumer card" if branch in OLDER_BRANCHES else ""
    return RuntimeUnavailable(
        f"the CUDA base image refuses driver {host.driver}{where}, although the training stack runs on it.",
        f"Use --runtime venv, set SCOREWRIGHT_BASE_IMAGE=ubuntu:24.04, or update to driver {FIRST_DRIVER} or later.",
        cause="driver_refused",
    )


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
            raise RuntimeUnavailable("this is a Slurm job, and a container would escape its limits.", cause="slurm_job")
        super().check_available(gpus, is_automatic)
        self.client = connect()
        _refuse_path()

    def driver_refusal(self, gpus: GpuHost) -> RuntimeUnavailable | None:
        return driver_refusal(gpus)

    def examine(self, gpus: GpuHost | None) -> Iterator[Diagnosis]:
        try:
            info = self.client.info()
        except RuntimeUnavailable as error:
            yield Diagnosis("engine", "note", error.problem, error.hint)
            yield from (
                Diagnosis(check, "note", "not checked, as there is no engine") for check in ("toolkit", "image")
            )
            return
        yield Diagnosis("engine", "ok", f"Docker {info['ServerVersion']}")
        if shows_toolkit(self.client):
            yield Diagnosis("toolkit", "ok", "the NVIDIA Container Toolkit is installed")
        else:
            hint = f"For GPUs, install nvidia-container-toolkit and restart Docker. {USE_VENV}"
            yield Diagnosis(
                "toolkit", "problem" if gpus else "note", "the NVIDIA Container Toolkit was not found", hint
            )
        yield self._examine_image(Path(info["DockerRootDir"]))

    def _examine_image(self, engine_folder: Path) -> Diagnosis:
        try:
            _refuse_path()
            if ready := ready_image():
                find_ready_image(self.client, ready)
                return Diagnosis("image", "ok", f"{ready}, from {READY_IMAGE}")
        except NoResources as error:
            return Diagnosis(
                "image", "note" if isinstance(error, RuntimeUnavailable) else "problem", error.problem, error.hint
            )
        if tag := self._built_tag():
            return Diagnosis("image", "ok", tag)
        if engine_folder.exists() and (free := free_disk(engine_folder)) < RUNTIME_BYTES:
            detail = f"not built, and the engine's disk has only {byte_size(free)} free"
            return Diagnosis("image", "problem", detail, f"Free {byte_size(RUNTIME_BYTES)} there. {USE_VENV}")
        if find_image(self.client, base_image()):
            return Diagnosis("image", "note", "not built yet", "The first run builds it, or run `scorewright image`.")
        hint = "The first run pulls the base. With no registry, run `make base-image` and set SCOREWRIGHT_BASE_IMAGE."
        return Diagnosis("image", "note", f"not built, and {base_image().partition('@')[0]} is not here", hint)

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
            cause="image_of_other_runtime",
        )
