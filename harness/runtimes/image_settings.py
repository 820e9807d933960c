"""The environment variables that choose an image, or the base to build one on."""

import os

from harness.host.paths import PINS

READY_IMAGE = "SCOREWRIGHT_IMAGE"
BASE_IMAGE = "SCOREWRIGHT_BASE_IMAGE"


def ready_image() -> str | None:
    """Returns the image to use in place of building one, if the user has named one."""
    return os.environ.get(READY_IMAGE) or None


def pinned_base_image() -> str:
    return (PINS / "base-image").read_text().strip()


def base_image() -> str:
    return os.environ.get(BASE_IMAGE) or pinned_base_image()


def is_path(image: str) -> bool:
    """Whether this names a file or folder. Only the spelling decides, so it means the same in every directory."""
    return image.startswith(("/", ".")) or image.endswith((".sif", ".tar"))
