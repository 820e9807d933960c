"""The harness's own small files in a run folder."""

from pathlib import Path
from typing import Any

import yaml

from core.base.documents import Document, write_atomically
from core.base.upgrade import RECIPE_VERSION, upgrade
from core.recipe.schema import Recipe
from core.recipe.sources import sources_of
from core.stored.run_folder import RunFolder


class LocalPaths(Document):
    """local.json: the local paths of the recipe's inputs, which the receipt leaves out."""

    sources: dict[str, str | None]
    files: dict[str, str] = {}
    """By their names in the receipt, the inputs that are not under their source: the images that it lists under
    elsewhere/, and the files of an adapter and its base."""


def stored_recipe(recipe: Recipe) -> dict[str, Any]:
    return {"format_version": RECIPE_VERSION} | recipe.model_dump(mode="json")


def parse_stored_recipe(stored: dict[str, Any], place: str) -> Recipe:
    """The inverse of `stored_recipe`. It raises ValidationError."""
    sections = dict(upgrade(stored, "recipe", place))
    sections.pop("format_version", None)
    return Recipe.model_validate(sections)


def recipe_text(stored: dict[str, Any]) -> str:
    return yaml.safe_dump(stored, sort_keys=False)


def write_recipe(run: RunFolder, published: Recipe, local: Recipe, paths_elsewhere: dict[str, Path]) -> None:
    write_atomically(run.recipe, recipe_text(stored_recipe(published)))
    files = {name: str(path) for name, path in paths_elsewhere.items()}
    LocalPaths(sources=sources_of(local), files=files).write(run.local)
