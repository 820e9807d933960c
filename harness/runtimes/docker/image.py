"""Connects to the local Docker engine, and builds, saves and loads the training image there.

The image is tagged by a digest of its inputs. Loading one never moves any of the engine's tags.
"""

import hashlib
import io
import json
import os
import shutil
import tarfile
from collections import deque
from contextlib import closing, suppress
from pathlib import Path, PurePosixPath
from typing import Any

import docker
from docker import DockerClient
from docker.errors import APIError, ImageLoadError, ImageNotFound
from docker.models.images import Image

from core.base.errors import BadInput, NoResources, RunFailed
from harness.host.source import StagedSource
from harness.report.reporter import Reporter
from harness.runtimes.base import READY_IMAGE, RuntimeUnavailable, base_image

GPUS_LABEL = "scorewright.gpus"
USE_VENV = "Or use --runtime venv."
INDEX_FILES = ("manifest.json", "index.json", "repositories")
TAG_KEYS = ("repotags", "io.containerd.image.name", "org.opencontainers.image.ref.name")
MAX_INDEX_BYTES = 2**20
SAVE_BY_ID = "Use the archive that `scorewright bundle` wrote, or make one with `docker save IMAGE_ID`."


def connect(patience_seconds: int = 10) -> DockerClient:
    address = _engine_address()
    if not address.startswith("unix://"):
        raise RuntimeUnavailable(
            "the Docker engine is a remote one, which can see neither this host's files nor its GPUs.",
            f"Unset DOCKER_HOST, or run `docker context use default`. {USE_VENV}",
            cause="remote_engine",
        )
    socket = address.removeprefix("unix://")
    if os.path.exists(socket) and not os.access(socket, os.R_OK | os.W_OK):  # noqa: PTH110 - never raises
        raise RuntimeUnavailable(
            "you have no permission to use the Docker engine.",
            f"Ask to join the group of {socket} and log in again, or set up rootless Docker. {USE_VENV}",
            cause="engine_forbidden",
        )
    try:
        client = docker.DockerClient(address, timeout=patience_seconds)
    except (docker.errors.DockerException, OSError) as error:
        raise RuntimeUnavailable(
            "no Docker engine answers.",
            f"Install Docker, or start it: its socket should be {socket}. {USE_VENV}",
            cause="no_engine",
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


def find_image(client: DockerClient, name: str) -> Image | None:
    try:
        return client.images.get(name)
    except ImageNotFound:
        return None


def find_ready_image(client: DockerClient, name: str) -> Image:
    """Returns the image that SCOREWRIGHT_IMAGE names. It is never pulled."""
    with suppress(APIError):  # the engine also answers with an error if the name is malformed
        return client.images.get(name)
    raise NoResources(
        f"{READY_IMAGE} is {name}, and the Docker engine has no such image.",
        f"Load or pull it, or unset {READY_IMAGE} to build one.",
        cause="no_such_image",
    )


def image_tag(client: DockerClient, source_sha256: str) -> str | None:
    """Returns the image's tag, or None if the base image has neither a digest in its name nor a local copy."""
    base = base_image()
    if "@sha256:" not in base:
        if (found := find_image(client, base)) is None:
            return None
        base = str(found.id)
    return "scorewright:" + hashlib.sha256(f"{base} {source_sha256}".encode()).hexdigest()[:16]


def ensure_image(client: DockerClient, source: StagedSource, reporter: Reporter) -> str:
    tag = image_tag(client, source.sha256)
    if tag and find_image(client, tag):
        return tag
    if find_image(client, base_image()) is None:
        _pull_base(client, reporter)
    tag = image_tag(client, source.sha256)
    assert tag is not None
    reporter.stage(f"Building the image {tag} (the first time: 8 GB and some minutes)")
    output: deque[str] = deque(maxlen=12)
    # Use the host's network: on shared hosts, mirrors and DNS servers are often unreachable from the bridge.
    for message in client.api.build(
        fileobj=_build_context(source.folder),
        custom_context=True,
        tag=tag,
        buildargs={"BASE_IMAGE": base_image()},
        network_mode="host",
        rm=True,
        forcerm=True,
        decode=True,
    ):
        output.extend(line for line in message.get("stream", "").splitlines() if line.strip())
        if "error" in message:
            raise RunFailed(
                "\n".join(["the image could not be built.", *output, message["error"][-300:]]),
                f"The build needs 12 GB of disk, and access to apt's and Python's package indexes. {USE_VENV}",
                cause="image_not_built",
            )
    return tag


def _build_context(folder: Path) -> io.BytesIO:
    """Returns the folder as a tar archive whose files are owned by root.

    The engine's build cache is keyed by owner too, so otherwise each user would rebuild the 8 GB layer.
    """
    context = io.BytesIO()
    with tarfile.open(fileobj=context, mode="w") as archive:
        for path in sorted(folder.rglob("*")):
            entry = archive.gettarinfo(path, path.relative_to(folder).as_posix())
            entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "", ""
            archive.addfile(entry, io.BytesIO(path.read_bytes()) if entry.isfile() else None)
    context.seek(0)
    return context


def _pull_base(client: DockerClient, reporter: Reporter) -> None:
    reporter.stage(f"Pulling {base_image().partition('@')[0]}")
    try:
        client.images.pull(base_image())
    except APIError as error:
        raise RuntimeUnavailable(
            f"the base image {base_image().partition('@')[0]} could not be pulled.",
            f"The engine says: {error.explanation}\n"
            f"With no registry, run `make base-image` and set SCOREWRIGHT_BASE_IMAGE as it says. {USE_VENV}",
            cause="image_not_pulled",
        ) from error


def save_archive(client: DockerClient, image_id: str, path: Path) -> None:
    """Saves by id, which leaves the image's tags out."""
    try:
        with path.open("wb") as file:
            file.writelines(client.api.get_image(image_id))
    except APIError as error:
        hint = "The engine needs room for a second copy of the image in its own folder."
        raise RunFailed(
            f"the Docker engine could not save the image: {error.explanation}", hint, cause="image_not_saved"
        ) from error


def load_archive(client: DockerClient, path: Path) -> str:
    """Loads an archive of one untagged image, and returns the image's id."""
    _check_archive(path)
    try:
        with path.open("rb") as file:
            return str(client.images.load(file)[0].id)
    except (APIError, ImageLoadError) as error:
        hint = "Check that the file is intact, and that the engine's disk has room for twice its size."
        raise RunFailed(f"the Docker engine could not load {path}: {error}", hint, cause="image_not_loaded") from error


def _check_archive(path: Path) -> None:
    tags: list[Any] = []
    images = 0

    def note_tags(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        # The engine matches keys in any case, and a key may be repeated.
        tags.extend(value for key, value in pairs if key.casefold() in TAG_KEYS and value)
        return dict(pairs)

    try:
        with tarfile.open(path, "r:") as archive:
            for entry in archive:
                if (name := PurePosixPath(entry.name).name) not in INDEX_FILES:
                    continue
                if not entry.isfile() or entry.size > MAX_INDEX_BYTES or not (file := archive.extractfile(entry)):
                    raise ValueError(f"its {name} is not a small, regular file")
                index = json.load(file, object_pairs_hook=note_tags)
                if name == "repositories":
                    tags.extend(index or ())
                elif name == "manifest.json":
                    images += len(index)
    except (OSError, tarfile.TarError, ValueError, TypeError, RecursionError) as error:
        raise BadInput(
            f"{path} cannot be read as a Docker image archive: {error}.", SAVE_BY_ID, cause="not_an_image_archive"
        ) from error
    if tags:
        raise BadInput(
            f"{path} carries the tags {json.dumps(tags[0])}, so loading it could replace an image that others run.",
            SAVE_BY_ID,
            cause="tagged_archive",
        )
    if images != 1:
        raise BadInput(f"{path} holds {images} images, and must hold one.", SAVE_BY_ID, cause="not_one_image")
