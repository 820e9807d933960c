"""The harness's own small files in a run folder."""

from pathlib import Path

import yaml

from core.base.documents import FORMAT_VERSION, Document, write_atomically
from core.protocol.run_folder import RunFolder
from core.recipe.schema import Recipe
from core.recipe.sources import sources_of


class LocalPaths(Document):
    """local.json: the local paths of the recipe's inputs, which the receipt leaves out."""

    sources: dict[str, str | None]
    files: dict[str, str] = {}
    """The local paths of the images that the receipt lists under elsewhere/, by their names in the receipt."""


def write_recipe(run: RunFolder, published: Recipe, local: Recipe, inputs: dict[str, Path]) -> None:
    content = {"format_version": FORMAT_VERSION, **published.model_dump(mode="json")}
    write_atomically(run.recipe, yaml.safe_dump(content, sort_keys=False))
    files = {name: str(path) for name, path in inputs.items() if name.split("/")[2:3] == ["elsewhere"]}
    LocalPaths(sources=sources_of(local), files=files).write(run.local)
