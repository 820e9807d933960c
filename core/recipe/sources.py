"""How a recipe names its inputs. Once anchored, a local source is an absolute path, and nothing else is."""

import glob
import os
import re
from operator import attrgetter
from pathlib import Path

from core.recipe.schema import TINY_DATA, TINY_MODEL, Recipe

SOURCE_KEYS = ("model.source", "model.pin", "data.train", "data.eval", "data.pin")
HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
FILE_SUFFIX = re.compile(r"\.(arrow|csv|gz|json|jsonl|ndjson|parquet|sha256|tsv|txt|xlsx)$", re.IGNORECASE)


def is_local(source: str) -> bool:
    return source.startswith("/")


def separate_split(source: str) -> tuple[str, str | None]:
    """Takes `:train` off the end of a data source, unless the colon is part of a real name."""
    place, colon, split = source.rpartition(":")
    if not colon or not re.fullmatch(r"[\w-]+", split) or (is_local(source) and os.path.lexists(source)):
        return source, None
    return place, split


def anchor_source(key: str, value: str, folder: Path) -> str:
    path = os.path.normpath(folder / os.path.expanduser(value))  # noqa: PTH111 - it must not fail on ~nobody
    name, _ = separate_split(value)
    if name in (TINY_MODEL, TINY_DATA):
        return value
    if os.path.lexists(path) or os.path.lexists(separate_split(path)[0]):
        return path
    if not FILE_SUFFIX.search(name):
        is_built_in_pin = key.endswith(".pin") and "/" not in value
        if is_built_in_pin or (HUB_ID.fullmatch(name) and not key.endswith(".pin")):
            return value
    if glob.has_magic(value) and not is_local(value) and not value.startswith("~"):
        return os.path.normpath(Path(glob.escape(str(folder))) / value)
    return path


def logical_name(source: str) -> str:
    """A source's name without the folders above it, which belong to one machine and may name a person."""
    return Path(source).name if is_local(source) else source


def with_sources(recipe: Recipe, sources: dict[str, str | None]) -> Recipe:
    for key, source in sources.items():
        section, name = key.split(".")
        recipe = recipe.changed(section, **{name: source})
    return recipe


def sources_of(recipe: Recipe) -> dict[str, str | None]:
    return {key: attrgetter(key)(recipe) for key in SOURCE_KEYS}


def with_logical_names(recipe: Recipe) -> Recipe:
    return with_sources(recipe, {key: source and logical_name(source) for key, source in sources_of(recipe).items()})
