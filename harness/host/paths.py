"""Where Scorewright's own files are, in a checkout and in an installed wheel."""

import os
from pathlib import Path

PACKAGES = Path(__file__).resolve().parents[2]
"""The folder that holds core/, harness/ and trainer/."""

_BUNDLED = PACKAGES / "harness" / "bundled"
IS_INSTALLED = _BUNDLED.is_dir()
RESOURCES = _BUNDLED if IS_INSTALLED else PACKAGES
PINS = RESOURCES / "pins"
RECIPES = RESOURCES / "recipes"
RUNTIME_LOCK = PINS / "runtime.txt"


def cache_folder() -> Path:
    if named := os.environ.get("SCOREWRIGHT_CACHE"):
        return Path(named).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "scorewright"
