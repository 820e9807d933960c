"""Saves an image to a tar archive and loads it again, without ever moving one of the engine's tags."""

import json
import tarfile
from pathlib import Path, PurePosixPath
from typing import Any

from docker import DockerClient
from docker.errors import APIError, ImageLoadError

from core.base.errors import BadInput, RunFailed

INDEX_FILES = ("manifest.json", "index.json", "repositories")
TAG_KEYS = ("repotags", "io.containerd.image.name", "org.opencontainers.image.ref.name")
MAX_INDEX_BYTES = 2**20
SAVE_BY_ID = "Use the archive that `scorewright bundle` wrote, or make one with `docker save IMAGE_ID`."


def save_archive(client: DockerClient, image_id: str, path: Path) -> None:
    """Saves by id, which leaves the image's tags out."""
    try:
        with path.open("wb") as file:
            file.writelines(client.api.get_image(image_id))
    except APIError as error:
        hint = "The engine needs room for a second copy of the image in its own folder."
        raise RunFailed(f"the Docker engine could not save the image: {error.explanation}", hint) from error


def load_archive(client: DockerClient, path: Path) -> str:
    """Loads an archive of one untagged image, and returns the image's id."""
    _check_archive(path)
    try:
        with path.open("rb") as file:
            return str(client.images.load(file)[0].id)
    except (APIError, ImageLoadError) as error:
        hint = "Check that the file is intact, and that the engine's disk has room for twice its size."
        raise RunFailed(f"the Docker engine could not load {path}: {error}", hint) from error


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
        raise BadInput(f"{path} cannot be read as a Docker image archive: {error}.", SAVE_BY_ID) from error
    if tags:
        raise BadInput(
            f"{path} carries the tags {json.dumps(tags[0])}, so loading it could replace an image that others run.",
            SAVE_BY_ID,
        )
    if images != 1:
        raise BadInput(f"{path} holds {images} images, and must hold one.", SAVE_BY_ID)
