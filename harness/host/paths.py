"""Where Scorewright's own files are, in a checkout and in an installed wheel."""

import os
import secrets
from datetime import datetime
from pathlib import Path

from platformdirs import user_cache_path

PACKAGES = Path(__file__).resolve().parents[2]
"""The folder that holds core/, harness/ and trainer/."""

_BUNDLED = PACKAGES / "harness" / "bundled"
IS_INSTALLED = _BUNDLED.is_dir()
RESOURCES = _BUNDLED if IS_INSTALLED else PACKAGES
PINS = RESOURCES / "pins"
RECIPES = RESOURCES / "recipes"


def cache_folder() -> Path:
    if named := os.environ.get("SCOREWRIGHT_CACHE"):
        return Path(named).absolute()
    return user_cache_path("scorewright")


RUNS = Path("runs")


def timestamped_name(suffix: str = "") -> Path:
    """A new name under runs/, for a run or a report."""
    return RUNS / f"{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}{suffix}"
