"""The harness's own small files in a run folder."""

from collections.abc import Iterable
from pathlib import Path

import yaml

from core.architectures.scorer_layouts import ADAPTER_CONFIG
from core.base.documents import FORMAT_VERSION, Document, write_atomically
from core.protocol.run_folder import RunFolder
from core.recipe.schema import Recipe
from core.recipe.sources import sources_of


class LocalPaths(Document):
    """local.json: the local paths of the recipe's inputs, which the receipt leaves out."""

    sources: dict[str, str | None]
    files: dict[str, str] = {}
    """By their names in the receipt, the inputs that are not under their source: the images that it lists under
    elsewhere/, and the files of an adapter and its base."""


def recipe_text(recipe: Recipe, only_keys: Iterable[str] | None = None) -> str:
    """`only_keys` also gives their order, which differs between releases."""
    values = recipe.by_key()
    sections: dict[str, dict[str, object]] = {section: {} for section in Recipe.model_fields}
    for key in filter(values.__contains__, values if only_keys is None else only_keys):
        section, name = key.split(".")
        sections[section][name] = values[key]
    content = {"format_version": FORMAT_VERSION} | {section: keys for section, keys in sections.items() if keys}
    return yaml.safe_dump(content, sort_keys=False)


def write_recipe(run: RunFolder, published: Recipe, local: Recipe, inputs: dict[str, Path]) -> None:
    write_atomically(run.recipe, recipe_text(published))
    adapters = tuple(name.removesuffix(ADAPTER_CONFIG) for name in inputs if name.endswith(f"/{ADAPTER_CONFIG}"))
    files = {
        name: str(path)
        for name, path in inputs.items()
        if name.split("/")[2:3] == ["elsewhere"] or name.startswith(adapters)
    }
    LocalPaths(sources=sources_of(local), files=files).write(run.local)
