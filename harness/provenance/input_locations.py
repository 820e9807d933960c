"""Finds, on this machine, the inputs that a receipt names."""

import glob
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from core.base.errors import BadInput, listing
from core.recipe.data_sections import key_of_part, part_of_key
from core.recipe.schema import TINY_DATA, TINY_MODEL, Recipe
from core.recipe.sources import (
    MEMBER_KEY,
    SCORER_KEYS,
    SOURCE_KEYS,
    anchor_source,
    is_local,
    is_source_key,
    separate_split,
    sources_of,
    split_scorers,
    value_of,
    with_sources,
)
from core.stored.run_folder import RunFolder
from harness.inputs.data import matching_files
from harness.inputs.scorers import members_of
from harness.provenance.artifacts import Artifacts
from harness.receipts.run_files import LocalPaths
from harness.receipts.statement import Receipt
from harness.report.terminal import plural

MOVABLE = ("model.source", "data.train", "data.eval", "data.sft")
Sources = dict[str, str | None]


def movable_keys(recipe: Recipe) -> list[str]:
    """Returns the keys of the inputs that may be given a new path, with one for each scorer."""
    return [key for key in sources_of(recipe) if _is_movable(key)]


def _is_movable(key: str) -> bool:
    return key in MOVABLE or (is_source_key(key) and key not in (*SOURCE_KEYS, *SCORER_KEYS))


def separate_moved(overrides: list[str]) -> tuple[Sources, list[str]]:
    """Splits overrides into the new locations of moved inputs, and all the others."""
    moved: Sources = {}
    others = []
    for override in overrides:
        key, _, value = override.partition("=")
        if value and key in SCORER_KEYS and value != "null":
            names = (each for name in split_scorers(value) for each in members_of(anchor_source(key, name, Path.cwd())))
            moved |= {f"{key}[{index}]": name for index, name in enumerate(names)}
        elif value and (key == "model.base" or _is_movable(key)):
            moved[key] = anchor_source(key, value, Path.cwd())
        else:
            others.append(override)
    return moved, others


def only_moved(overrides: list[str], command: str) -> Sources:
    moved, others = separate_moved(overrides)
    if others:
        raise BadInput(
            f"{others[0]} is not the path of an input.", f"`{command}` accepts {', '.join((*MOVABLE, *SCORER_KEYS))}."
        )
    return moved


def known_sources(run: RunFolder, receipt: Receipt) -> Sources:
    """Returns each input's location from local.json, falling back to the working directory, as a copied run needs."""
    here = {key: name and anchor_source(key, name, Path.cwd()) for key, name in sources_of(receipt.recipe).items()}
    stored = LocalPaths.read(run.local).sources if run.local.exists() else here
    return {
        key: here[key]
        if not _exists_or_is_remote(stored.get(key)) and _exists_or_is_remote(here[key])
        else stored.get(key)
        for key in here
    }


def locate_inputs(artifacts: Artifacts, moved: Sources) -> Sources:
    """Returns `moved` with the inputs that a bundle holds, or that lie beside a lone receipt."""
    found: Sources = {}
    if artifacts.bundle:
        found |= {
            key: anchor_source(key, f"./{name}", artifacts.folder) for key, name in artifacts.bundle.sources.items()
        }
    elif artifacts.form == "receipt":
        known = known_sources(artifacts.home, artifacts.receipt)
        for key, recorded in sources_of(artifacts.receipt.recipe).items():
            if recorded and key in movable_keys(artifacts.receipt.recipe) and not _exists_or_is_remote(known[key]):
                beside = anchor_source(key, recorded, artifacts.folder)
                found |= {key: beside} if _exists_or_is_remote(beside) else {}
    return found | moved


def ask_for_missing(recipe: Recipe, receipt: Receipt, keys: Sequence[str] | None = None) -> None:
    """Raises if a local input of the recipe does not exist, and gives the names and hashes of its files."""
    sources, names, lines = sources_of(recipe), sources_of(receipt.recipe), []
    missing = [
        key for key in (movable_keys(recipe) if keys is None else keys) if not _exists_or_is_remote(sources[key])
    ]
    for key in missing:
        files = receipt.inputs_in(folder_of_key(key))
        images = len(receipt.inputs_in(f"pictures/{part_of_key(key)}"))
        beside = f", with {plural(images, 'image file')} that it names" if images else ""
        lines.append(f"{key} was {names[key]}{beside}, and is not at {sources[key]}. Its SHA256s are:")
        lines += [f"  {line}" for line in listing([f"{digest}  {name}" for name, digest in files.items()]).split("\n")]
    if missing:
        counts = Counter(key.partition("[")[0] for key in movable_keys(recipe))
        lists = dict.fromkeys(key.partition("[")[0] for key in missing)
        raise BadInput(
            "\n".join(["some of the run's inputs are not here.", *lines]),
            f"Add {' '.join(key + '=' + ','.join(['PATH'] * counts[key]) for key in lists)} to the command.",
        )


def _exists_or_is_remote(source: str | None) -> bool:
    place = separate_split(source or "")[0]
    return not is_local(place) or Path(place).exists() or bool(glob.glob(place, recursive=True))  # noqa: PTH207


def with_local_inputs(recipe: Recipe, run: RunFolder, receipt: Receipt, moved: Sources) -> Recipe:
    # The receipt's hashes are stricter than any pin, and the pin's file may be gone, so such pins are dropped.
    hashed = {name.partition("/")[0] for name in receipt.inputs}
    unneeded = {key: None for key, folder in (("model.pin", "base-model"), ("data.pin", "data")) if folder in hashed}
    recipe = with_sources(recipe, known_sources(run, receipt) | moved | unneeded)
    local = (key for key in moved if is_local(moved[key] or "") and key.endswith((".train", "model.source")))
    return with_sources(recipe, {f"{key.rpartition('.')[0]}.revision": None for key in local})


def key_of_input(name: str) -> tuple[str, str]:
    """Returns the recipe key of an input's source, and the input's name within that source."""
    folder, _, rest = name.partition("/")
    split, _, within = rest.partition("/")
    if folder == "scorers":
        role, _, index = split.partition("-")
        return f"{role}.model[{index}]", within
    return ("model.source", rest) if folder == "base-model" else (key_of_part(split), within)


def folder_of_key(key: str) -> str:
    """Returns the folder under which a receipt lists a source's files."""
    if member := MEMBER_KEY.fullmatch(key):
        return f"scorers/{member[1]}-{member[2]}"
    return "base-model" if key == "model.source" else f"data/{part_of_key(key)}"


def is_model_key(key: str) -> bool:
    return key == "model.source" or bool(MEMBER_KEY.fullmatch(key))


def is_built_in(source: str | None) -> bool:
    return separate_split(source or "")[0] in (TINY_MODEL, TINY_DATA)


def root_of(key: str, source: str | None, receipt: Receipt) -> Path | None:
    """Returns the local folder that a source's file names are relative to, if there is one. Nothing is downloaded."""
    place = separate_split(source)[0] if source and not is_model_key(key) else source
    if place is None or is_built_in(place):
        return None
    if not is_local(place):
        from huggingface_hub import constants

        kind, revision = "models" if is_model_key(key) else "datasets", _revision(key, place, receipt)
        snapshot = Path(constants.HF_HUB_CACHE, f"{kind}--{place.replace('/', '--')}", "snapshots", revision or "none")
        return snapshot if snapshot.is_dir() else None
    if Path(place).is_dir():
        is_run = is_model_key(key) and not Path(place, "config.json").exists() and RunFolder(Path(place)).model.is_dir()
        return RunFolder(Path(place)).model if is_run else Path(place)
    with suppress(BadInput):
        return matching_files(place, key).path
    return None


def _revision(key: str, hub_id: str, receipt: Receipt) -> str | None:
    if MEMBER_KEY.fullmatch(key):
        return receipt.record.scorer_revisions.get(hub_id)
    if not _is_movable(key):
        return None
    revision: str | None = value_of(
        receipt.recipe, f"{key}_revision" if key == "data.sft" else f"{key.rpartition('.')[0]}.revision"
    )
    return revision
