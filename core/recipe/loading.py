"""Builds a recipe from YAML files and KEY=VALUE overrides.

Reference: keys > Recipe files

```yaml
extends: smollm2-135m        # a built-in name, or a file
data:
  train: pairs/train.jsonl   # relative to this file; on the command line, to the working directory
optimizer.lr: 5e-5
kinds:                       # settings for some kinds only; they come after the file's other keys
  grpo, ppo:
    optimizer.lr: 1e-5
```

`tiny` is used if you give neither a recipe nor `model.source`. Otherwise, unset keys take their defaults, which are the
published Safe RLHF-V settings.

`null` unsets a key. Setting `model.source` clears an inherited revision, pin and base. Setting `data.train` clears the
data's revision and pin, and `data.eval`.

The default model is the 7B, so a file that looks unfinished is refused: one with no settings, and, unless something
else names the model, one with nothing under `model:` or with a model only for other kinds.

In a recipe, a layout file or a YAML value, aliases may repeat 5,000 keys and values. Written out as `KEY=VALUE`, it may
have 10,000,000 characters.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from core.base.errors import BadInput, listing
from core.base.upgrade import upgrade, without_removed_keys
from core.kinds import KINDS, Kind
from core.recipe.data_sections import DataSet
from core.recipe.key_advice import KEYS, advice_on
from core.recipe.rl_sections import CostPart, RewardPart
from core.recipe.schema import Recipe
from core.recipe.section import NULLS
from core.recipe.sources import anchor_source, is_layout_file, is_signals_key, is_source_key, split_scorers
from core.recipe.yaml_text import parse_yaml, read_layout, read_yaml

DATA_KEY = re.compile(r"data\.(?:mix\.(?P<set>[^.]+)\.)?(?P<name>[^.]+)(?:\.(?P<column>.+))?", re.DOTALL)
PART_KEY = re.compile(r"(?P<role>reward|cost)\.mix(?:\.(?P<part>[^.]+)(?:\.(?P<name>.+))?)?", re.DOTALL)
PART_KEYS = {
    role: [field.alias or name for name, field in part.model_fields.items()]
    for role, part in (("reward", RewardPart), ("cost", CostPart))
}
TABLES = {
    "columns": "map our column names to yours. Write data.columns.prompt=NAME",
    "values": "map the labels of a column to ours. Write 'data.values.winner={left: a, right: b}'",
    "mix": "name its data sets. Write data.mix.NAME.train=FILE",
}
"""The data keys that hold a table, each with what the table must do."""
CLEARED_BY = {
    "model.source": ("model.revision", "model.pin", "model.base"),
    "data.train": ("data.eval", "data.revision", "data.pin"),
    "data.sft": ("data.sft_revision",),
}
"""Setting one of these keys clears the inherited values of the keys listed for it."""
LISTS = ("optimizer.betas", "lora.targets")
TEMPLATE_ARGS = "model.template_args"
COMMAND_LINE = "the command line"
UNKNOWN_KEYS_LISTED = 40
NAME_A_MODEL = "Give it `model.source: MODEL`, or start it from a built-in recipe, as with `extends: llava-1.5-7b`."


@dataclass(frozen=True)
class Layer:
    """One file's settings, or the command line's, by dotted key."""

    place: str
    folder: Path | None
    """The folder that its paths are relative to, or None if they are already resolved."""
    values: dict[str, Any]
    has_gap_for_model: bool = False
    """Whether the file has a `model` heading with nothing under it, or names a model only for some kinds."""


def load_recipe(name: str | None, overrides: Sequence[str], built_in: Path, kind: Kind | None = None) -> Recipe:
    """`kind` selects the parts of a file that are under `kinds`."""
    last = Layer(COMMAND_LINE, Path.cwd(), parse_overrides(overrides))
    if name is None and "model.source" not in last.values:
        name = "tiny"
    layers = [] if name is None else _read_chain(_find(name, Path.cwd(), built_in), built_in, kind, [])
    recipe = _validate([*layers, last])
    is_unintended = not any(layer.values for layer in layers) or any(layer.has_gap_for_model for layer in layers)
    if is_unintended and not any("model.source" in layer.values for layer in (*layers, last)):
        raise BadInput(f"the recipe {name} names no model.", NAME_A_MODEL, cause="no_model")
    return recipe


def override_recipe(recipe: Recipe, overrides: Sequence[str]) -> Recipe:
    resolved = Layer("the run's recipe", None, _flatten(recipe.model_dump(mode="json")))
    return _validate([resolved, Layer(COMMAND_LINE, Path.cwd(), parse_overrides(overrides))])


def _find(name: str, folder: Path, built_in: Path) -> Path:
    known = {path.stem: path for path in built_in.glob("*.yaml")}
    if name in known:
        return known[name]
    path = folder / Path(name).expanduser()
    if not path.is_file():
        raise BadInput(
            f"there is no recipe {name}.",
            f"Name a YAML file, or a built-in recipe: {', '.join(sorted(known))}.",
            cause="no_such_recipe",
        )
    return path.absolute()


def _read_chain(path: Path, built_in: Path, kind: Kind | None, children: list[Path]) -> list[Layer]:
    """Returns the layers of a recipe file and of those that it extends, base first."""
    if path.resolve() in children:
        raise BadInput(
            f"{path} extends itself, through {children[-1]}.", "Remove one `extends`.", cause="extends_itself"
        )
    content = read_yaml(path) or {}
    if not isinstance(content, dict):
        raise BadInput(
            f"{path} is not a recipe.",
            "A recipe holds `key: value` lines, such as `train.epochs: 1`.",
            cause="not_a_recipe",
        )
    is_empty, has_gap = not _flatten(content).keys() - {"format_version"}, content.get("model") in ("", {})
    content = upgrade(content, "recipe", path)
    if is_empty:
        raise BadInput(
            f"{path} is empty.", f"If it lost its settings, restore it. {NAME_A_MODEL}", cause="empty_recipe"
        )
    content.pop("format_version", None)
    parent = content.pop("extends", None)
    parts = _parts_for(kind, by_kinds := content.pop("kinds", None) or {}, path)
    has_gap |= any("model.source" in _flatten(part) for part in by_kinds.values())
    layers = [Layer(str(path), path.parent, _flatten(part), has_gap) for part in (content, *parts)]
    if parent is None:
        return layers
    parent_path = _find(str(parent), path.parent, built_in)
    return [*_read_chain(parent_path, built_in, kind, [*children, path.resolve()]), *layers]


def _parts_for(kind: Kind | None, by_kinds: Any, path: Path) -> list[dict[str, Any]]:
    """Returns the settings under `kinds` that apply to this kind. A heading may list several, as in `grpo, ppo`."""
    hint = f"Under `kinds`, put recipe keys below one or more of: {', '.join(KINDS)}."
    if not isinstance(by_kinds, dict) or not all(isinstance(part, dict) for part in by_kinds.values()):
        raise BadInput(f"{path}: `kinds` does not map kinds to their settings.", hint, cause="bad_kinds")
    parts = []
    for heading, part in by_kinds.items():
        names = [name.strip() for name in heading.split(",")]
        if unknown := [name for name in names if name not in KINDS]:
            raise BadInput(f"{path}: {unknown[0]!r} is not a kind of training.", hint, cause="unknown_kind")
        _checked_keys(_flatten(part), str(path))
        parts += [part] if kind and kind.name in names else []
    return parts


def parse_overrides(overrides: Sequence[str]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not text:
            # An empty value is most often a shell variable that was never set.
            raise BadInput(
                f"{override!r} is not KEY=VALUE.",
                "Write it like train.epochs=1. To unset a key, write KEY=null.",
                cause="not_key_value",
            )
        if key in LISTS and not text.startswith("[") and text != "null":
            text = f"[{text}]"
        if is_signals_key(key) and text != "null":
            values[key] = split_scorers(text)
            continue
        name, column = _data_key(key)
        is_structured = key in LISTS or (name in TABLES and not column) or (name == "values" and text[0] == "{")
        is_structured |= key == TEMPLATE_ARGS or (is_mix_or_part(key) and text[0] == "{")
        values |= _flatten({key: parse_yaml(text, key) if is_structured else text})
    return values


def _data_key(key: str) -> tuple[str | None, str | None]:
    """Splits a key of any data set, such as data.mix.NAME.columns.prompt, into its name and its column."""
    found = DATA_KEY.fullmatch(key)
    return (found["name"], found["column"]) if found else (None, None)


def is_mix_or_part(key: str) -> bool:
    return bool((found := PART_KEY.fullmatch(key)) and not found["name"])


def _flatten(content: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, value in content.items():
        key = f"{prefix}{name}"
        data_name, column = _data_key(key)
        is_whole = data_name == "layout" or (data_name in ("columns", "values") and column)
        if isinstance(value, dict) and not is_whole and not key.startswith(f"{TEMPLATE_ARGS}."):
            values |= _flatten(value, f"{key}.")
        elif value != "" or key in KEYS or key not in Recipe.model_fields:
            values[key] = None if value in NULLS else value
    return values


def _validate(layers: list[Layer]) -> Recipe:
    values: dict[str, Any] = {}
    places: dict[str, str] = {}
    for layer in layers:
        for key in layer.values.keys() & CLEARED_BY.keys():
            values |= dict.fromkeys(CLEARED_BY[key])
        for key, value in _checked_keys(layer.values, layer.place).items():
            if value is None and key.startswith(("data.mix", "reward.mix", "cost.mix", TEMPLATE_ARGS)):
                values = {other: each for other, each in values.items() if not other.startswith(f"{key}.")}
            values[key] = _anchored(key, [value] if is_signals_key(key) and isinstance(value, str) else value, layer)
            places[key] = layer.place

    if values.get("data.train", "") is None:
        raise BadInput(
            "this recipe has no data of its own.",
            "Add data.train=FILE, and data.eval=FILE if you have one.",
            cause="no_data",
        )

    nested: dict[str, Any] = {}
    for key, value in values.items():
        _nest(nested, key, value, places.get(key, "the recipe"))
    try:
        recipe = Recipe.model_validate(nested)
    except ValidationError as error:
        problems: dict[str, str] = {}
        branches = {detail["loc"] for detail in error.errors()}
        for detail in error.errors():
            key = ".".join(map(str, detail["loc"][: 4 if detail["loc"][1:2] == ("mix",) else 2]))
            is_missing = detail["type"] == "missing" and key not in LISTS
            found = "nothing" if detail["input"] is None or is_missing else repr(detail["input"])
            if detail["type"] == "missing":
                expected = "is needed" if is_missing else "needs two numbers"
            else:
                expected = re.sub("^Input should", "should", detail["msg"]).partition(", unable to parse")[0]
            expected += ", or 'auto'" if (*detail["loc"][:2], "literal['auto']") in branches else ""
            problems.setdefault(key, f"{places.get(key, 'the recipe')}: {key} {expected}; found {found}.")
        raise BadInput(
            listing(list(problems.values())), "docs/reference/keys.md describes each key.", cause="bad_value"
        ) from error
    if recipe.compute.is_sharded and recipe.lora.quantize:
        raise BadInput(
            "compute.zero_stage=3 cannot shard the 4-bit weights of lora.quantize.",
            "Leave out one of them. On four GPUs or more, a shard of the bf16 weights is the smaller.",
            cause="cannot_shard_quantized",
        )
    return recipe


def _nest(nested: dict[str, Any], key: str, value: Any, place: str) -> None:
    name, column = _data_key(key)
    path = key.removesuffix(f".{column}").split(".") if column else key.split(".")
    if key.startswith(f"{TEMPLATE_ARGS}."):
        path = key.split(".", 2)
    elif (key == TEMPLATE_ARGS or is_mix_or_part(key)) and value is None:
        return
    elif is_mix_or_part(key):
        example = f"{key}{'.NAME' * key.endswith('.mix')}.model=SIGNAL"
        raise BadInput(f"{place}: {key} must have keys of its own. Write {example}.", cause="not_a_table")
    elif key == TEMPLATE_ARGS:
        raise BadInput(
            f"{place}: {key} must name its arguments. Write {key}.enable_thinking=false.", cause="unnamed_arguments"
        )
    elif name == "values" and column and isinstance(value, str | None) and "." in column:
        path += column.split(".", 1)  # data.values.NAME.LABEL=MEANING
    elif name == "columns" and column:
        path.append(column)
    elif name == "values" and column and isinstance(value, dict):
        path, value = [*path, column], dict(value)
    elif name in TABLES and value is None:
        return
    elif name in TABLES:
        raise BadInput(f"{place}: {key} must {TABLES[name]}.", cause="not_a_table")
    for step in path[:-1]:
        nested = nested.setdefault(step, {})
    nested[path[-1]] = value


def _anchored(key: str, value: Any, layer: Layer) -> Any:
    if is_signals_key(key) and isinstance(value, list):
        return [_anchored(key, each, layer) for each in value]
    if layer.folder and isinstance(value, str) and is_layout_file(key, value):
        # The recipe holds the file's contents, so that a receipt needs no other file.
        return read_layout(layer.folder / Path(value).expanduser())
    is_source = is_source_key(key) and isinstance(value, str)
    return anchor_source(key, value, layer.folder) if is_source and layer.folder else value


def _checked_keys(values: dict[str, Any], place: str) -> dict[str, Any]:
    values = without_removed_keys(values, place)
    _refuse_unknown(values, place)
    return values


def _refuse_unknown(keys: Iterable[str], place: str) -> None:
    """Lists them all, since another trainer's config has many."""
    unknown: dict[str, str] = {}
    for key in keys:
        name, column = _data_key(key)
        is_mixed = key.startswith("data.mix.") and name in DataSet.model_fields
        if key in KEYS or key.startswith(f"{TEMPLATE_ARGS}.") or (name in TABLES if column else is_mixed):
            continue
        if part := PART_KEY.fullmatch(key):
            if part["name"] in (None, *(names := PART_KEYS[part["role"]])):
                continue
            hint = f"A part of {part['role']}.mix has these: {', '.join(names)}."
            raise BadInput(f"{place}: unknown key {key!a}.", hint, cause="unknown_key")
        if key.startswith("data.mix."):
            hint = f"A data set has these: {', '.join(DataSet.model_fields)}."
            raise BadInput(f"{place}: unknown key {key!a}.", hint, cause="unknown_key")
        shown = key if key.isprintable() and key == key.strip() else ascii(key)
        unknown[f"{place}: unknown key {shown}."] = (len(unknown) < UNKNOWN_KEYS_LISTED and advice_on(key)) or ""
    hint = "docs/reference/keys.md lists all the keys."
    if len(unknown) > 1:
        raise BadInput(
            listing([" ".join(each).strip() for each in unknown.items()], limit=UNKNOWN_KEYS_LISTED),
            hint,
            cause="unknown_key",
        )
    if unknown:
        problem, advice = unknown.popitem()
        raise BadInput(problem, f"{advice} {hint}".strip(), cause="unknown_key")
