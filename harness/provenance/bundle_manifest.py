"""bundle.json: what a bundle holds, and where a replay finds each thing in it."""

from typing import Annotated

from pydantic import BaseModel, Field, NonNegativeInt

from core.base.documents import Document
from core.base.inside_path import InsidePath
from core.recipe.sources import MEMBER_KEY
from harness.runtimes.choices import RuntimeChoice

BUNDLE_MANIFEST, INPUTS, WHEELS, LOCKS = "bundle.json", "inputs", "wheels", "locks"
BUNDLER = "scorewright.zip"
"""The release that made the bundle, under a name that a person can type, for a host that has no Scorewright."""
DATA_KEY = r"data\.(sft|(mix\.[\w-]+\.)?(train|eval))"
SourceKey = Annotated[str, Field(pattern=rf"^(model\.source|{DATA_KEY}|{MEMBER_KEY.pattern})$")]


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
    sources: dict[SourceKey, InsidePath]
    """By recipe key, the source within the bundle. Like any source, it may be a glob or end in `:SPLIT`."""
    inputs: dict[str, InsidePath]
    """By its name in the receipt, where each input is."""
    moved_images: dict[str, dict[str, InsidePath]]
    """By split and data file, the images that the file names by a path that leads out of the bundle."""
    files: dict[InsidePath, BundledFile]
