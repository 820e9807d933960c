"""Resolves a recipe's model and data sources. After `anchor_source`, only local sources are absolute paths."""

import glob
import os
import re
from functools import reduce
from pathlib import Path
from typing import Any

from core.base.errors import BadInput
from core.recipe.rl_sections import ROLES
from core.recipe.schema import TINY_DATA, TINY_MODEL, Recipe

SOURCE_KEYS = ("model.source", "model.base", "model.pin", "data.train", "data.eval", "data.pin", "data.sft")
SCORER_KEYS = tuple(f"{role}.model" for role in ROLES)
"""Each holds a list of sources. `reward.model[0]` names the first of a list."""
MEMBER_KEY = re.compile(rf"({'|'.join(ROLES)})\.model\[(\d{{1,3}})\]")
MIXED_KEY = re.compile(r"data\.mix\.([^.]+)\.(train|eval|revision)")
HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
FILE_SUFFIX = re.compile(r"\.(arrow|csv|gz|json|jsonl|ndjson|parquet|sha256|tsv|txt|xls[xm]?|zstd?|bz2|xz)$", re.I)


def is_source_key(key: str) -> bool:
    is_mixed = MIXED_KEY.fullmatch(key) and not key.endswith(".revision")
    return key in (*SOURCE_KEYS, *SCORER_KEYS) or bool(is_mixed or MEMBER_KEY.fullmatch(key))


def is_layout_file(key: str, value: str) -> bool:
    return bool(re.fullmatch(r"data\.(mix\.[^.]+\.)?layout", key)) and value.lower().endswith((".yaml", ".yml"))


def value_of(recipe: Recipe, key: str) -> Any:
    return reduce(lambda part, name: dict(part)[name], key.split("."), recipe)


def is_local(source: str) -> bool:
    return source.startswith("/")


def separate_split(source: str) -> tuple[str, str | None]:
    """Splits a suffix such as `:train` off a data source, unless the colon is part of an existing file's name."""
    place, colon, split = source.rpartition(":")
    if not colon or not re.fullmatch(r"[\w-]+", split) or (is_local(source) and os.path.lexists(source)):
        return source, None
    return place, split


def anchor_source(key: str, value: str, folder: Path) -> str:
    """Makes a local source an absolute path, relative to `folder`. Hub ids and built-in names are left unchanged."""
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
    """Returns a source's name without its parent folders, which are machine-specific and may contain a user name."""
    return Path(source).name if is_local(source) else source


def with_sources(recipe: Recipe, sources: dict[str, str | None]) -> Recipe:
    for key, source in sources.items():
        if member := MEMBER_KEY.fullmatch(key):
            role, index = member[1], int(member[2])
            members = getattr(recipe, role).model or ()
            if index >= len(members):
                raise BadInput(
                    f"{role}.model names more models than the run has, which is {len(members)}.",
                    cause="too_many_models",
                )
            recipe = recipe.changed(role, model=(*members[:index], source or members[index], *members[index + 1 :]))
        elif mixed := MIXED_KEY.fullmatch(key):
            if mixed[1] not in (mix := recipe.data.mix):
                raise BadInput(f"{key}: the run has no data set named {mixed[1]}.", cause="no_such_data_set")
            recipe = recipe.changed("data", mix=mix | {mixed[1]: mix[mixed[1]].model_copy(update={mixed[2]: source})})
        else:
            section, name = key.split(".")
            recipe = recipe.changed(section, **{name: source})
    return recipe


def sources_of(recipe: Recipe) -> dict[str, str | None]:
    members = {
        f"{key}[{index}]": source for key in SCORER_KEYS for index, source in enumerate(value_of(recipe, key) or ())
    }
    mixed = (f"data.mix.{name}.{split}" for name in recipe.data.mix for split in ("train", "eval"))
    return {key: value_of(recipe, key) for key in (*SOURCE_KEYS, *mixed)} | members


def split_scorers(text: str) -> list[str]:
    """Splits a command line's `A,B` or `[A,B]`. An existing path is taken whole."""
    if os.path.lexists(text):
        return [text]
    names = [name.strip().strip("\"'") for name in text.removeprefix("[").removesuffix("]").split(",")]
    if not all(names):
        raise BadInput(
            f"{text!r} has an empty name.",
            "Separate the models with commas, as in reward.model=A,B.",
            cause="empty_name",
        )
    return names


def with_logical_names(recipe: Recipe) -> Recipe:
    return with_sources(recipe, {key: source and logical_name(source) for key, source in sources_of(recipe).items()})
