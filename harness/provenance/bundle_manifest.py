"""bundle.json: what a bundle holds, and where a replay finds each thing in it."""

from typing import Literal

from pydantic import BaseModel, NonNegativeInt

from core.base.documents import Document
from core.base.inside_path import InsidePath
from harness.runtimes.choices import RuntimeChoice

BUNDLE_MANIFEST, INPUTS, WHEELS, LOCKS = "bundle.json", "inputs", "wheels", "locks"
BUNDLER = "scorewright.zip"
"""The release that made the bundle, under a name that a person can type, for a host that has no Scorewright."""


class BundledFile(BaseModel):
    bytes: NonNegativeInt
    sha256: str


class BundleManifest(Document):
    invocation: str
    """The run's id in its receipt."""
    runtime: RuntimeChoice | None
    """The runtime that the bundle has the packages for: wheels for venv, and otherwise an image."""
    python: str
    """The Python version that any wheels are for, such as 3.11."""
    left_out: list[str]
    sources: dict[Literal["model.source", "data.train", "data.eval"], InsidePath]
    """By recipe key, the source within the bundle. Like any source, it may be a glob or end in `:SPLIT`."""
    inputs: dict[str, InsidePath]
    """By its name in the receipt, where each input is."""
    moved_images: dict[str, dict[str, InsidePath]]
    """By split and data file, the images that the file names by a path that leads out of the bundle."""
    files: dict[InsidePath, BundledFile]
