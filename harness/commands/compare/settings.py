"""Finds the recipe keys whose values differ among runs."""

from collections import defaultdict
from typing import Any

from core.base.hashing import sha256_of_listing
from core.recipe.sources import sources_of
from harness.provenance.input_locations import folder_of_key, movable_keys
from harness.receipts.statement import Receipt

SEED = "train.seed"


def differing_settings(receipts: list[Receipt]) -> list[dict[str, Any]]:
    """Returns each run's values of the keys that differ, with the seed last."""
    recipes = list(map(_by_key, receipts))
    _mark_namesakes(receipts, recipes)
    keys = sorted(dict.fromkeys(key for recipe in recipes for key in recipe), key=SEED.__eq__)
    differing = [key for key in keys if any(recipe.get(key) != recipes[0].get(key) for recipe in recipes)]
    return [{key: recipe.get(key) for key in differing} for recipe in recipes]


def _by_key(receipt: Receipt) -> dict[str, Any]:
    keys: dict[str, Any] = receipt.recipe.by_key()
    sets = keys.pop("data.mix")
    return keys | {f"data.mix.{name}.{key}": value for name, each in sets.items() for key, value in each.items()}


def _mark_namesakes(receipts: list[Receipt], recipes: list[dict[str, Any]]) -> None:
    """A receipt has only an input's name. Where one name stands for different files, it gets a digest of them."""
    found = defaultdict[tuple[str, str], dict[int, str]](dict)
    for index, receipt in enumerate(receipts):
        names = sources_of(receipt.recipe)
        for key in movable_keys(receipt.recipe):
            if (name := names[key]) and (files := receipt.inputs_in(folder_of_key(key))):
                found[key, name][index] = sha256_of_listing(files)[:8]
    for (key, name), digests in found.items():
        listed, _, position = key.removesuffix("]").partition("[")
        for index, digest in digests.items() if len({*digests.values()}) > 1 else ():
            holder: Any = recipes[index][listed] if position else recipes[index]
            holder[int(position) if position else key] = f"{name}@{digest}"
