"""Builds the training image, which is tagged by a digest of its inputs."""

import hashlib
import io
import tarfile
from collections import deque
from contextlib import suppress
from pathlib import Path

from docker import DockerClient
from docker.errors import APIError, ImageNotFound
from docker.models.images import Image

from core.base.errors import NoResources, RunFailed
from harness.console.reporter import Reporter
from harness.host.source import StagedSource
from harness.runtimes.base import RuntimeUnavailable
from harness.runtimes.docker.engine import USE_VENV
from harness.runtimes.image_settings import READY_IMAGE, base_image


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
        ) from error
