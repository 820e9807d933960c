"""The base that an image is built on: an image in a registry or a Docker engine, or a local file or folder."""

import re
from dataclasses import dataclass
from pathlib import Path

from core.base.errors import BadInput
from harness.runtimes.apptainer.digests import remembered_sha256, sha256_of_folder
from harness.runtimes.image_settings import BASE_IMAGE, base_image, is_path

SIF_MAGIC, SIF_MAGIC_OFFSET = b"SIF_MAGIC", 32


@dataclass(frozen=True)
class Base:
    name: str
    """What the receipt calls it. A local base goes by its digest, so that the receipt holds no path."""
    path: Path | None = None

    def header(self, scratch: Path) -> str:
        """Returns the first lines of a definition that is built in `scratch`."""
        if self.path is None:
            # Apptainer takes a tag or a digest, but not both.
            return f"Bootstrap: docker\nFrom: {re.sub(r':[^:/@]+@', '@', self.name)}\n"
        (scratch / "base").symlink_to(self.path)  # a definition has no way to quote a path
        return (
            f"Bootstrap: {'localimage' if self.path.is_dir() or is_sif(self.path) else 'docker-archive'}\nFrom: base\n"
        )


def chosen_base() -> Base:
    if not is_path(name := base_image()):
        return Base(name)
    path = Path(name).resolve()
    if path.is_file():
        return Base(f"sha256:{remembered_sha256(path)}", path)
    if (path / "etc").is_dir():
        return Base(f"sha256:{sha256_of_folder(path)}", path)
    raise BadInput(
        f"{BASE_IMAGE} is {name}, which is neither a file nor the root folder of a Linux system.",
        "Name a .sif file, a `docker save` archive or a root folder. `make base-image` makes one.",
    )


def is_sif(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(SIF_MAGIC_OFFSET + len(SIF_MAGIC))[SIF_MAGIC_OFFSET:] == SIF_MAGIC
    except OSError as error:
        raise BadInput(f"{path} cannot be read: {error.strerror}.", "Check the image's path.") from error
