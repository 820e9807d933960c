"""The one module that knows what earlier releases wrote and accepted.

Every stored document passes through `upgrade` as it is read. The file itself is left alone, since a receipt is signed
and lists the hashes of the others.

Reference: files > Versions

Each of Scorewright's formats has a `format_version`. It is {RECIPE_VERSION} for the receipt, recipe.yaml and
sweep.json, and {FORMAT_VERSION} for every other file and for `--json`. A file with a lower version is read as it is,
and is not rewritten unless you resume its run. One with a higher version is refused.
"""

import copy
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from pydantic import TypeAdapter, ValidationError

from core.base.errors import BadInput

Content = dict[str, Any]
Format = Literal["receipt", "recipe", "sweep", "parent rows", "evaluation", "checkpoint", "document"]
RECIPE_VERSION = 2
"""The version of each format that holds a recipe. Version 0.1.0 would take a key that is absent for its old value."""
FORMAT_VERSION = 1
"""The version of every other format."""
OUR_FIELD = "scorewright_run"
"""Our part of a receipt. SLSA names extension fields <vendor>_<field>."""


class NewerFormat(BadInput):
    pass


class RemovedKey(NamedTuple):
    default: object
    """The last released default, which is what happens now."""
    step: str


REMOVED_KEYS = {
    "data.reader": RemovedKey(2, "Then run `scorewright check` on the data, since some files are read differently."),
    "model.stop_at_turn_end": RemovedKey(
        True, "To stop at other tokens, edit eos_token_id in a copy of the model's generation_config.json."
    ),
}
UNRECORDED: dict[str, Content] = {
    "model": {"stack": "transformers-4.48", "value_head": False},
    "compute": {
        "zero_stage": 2,
        "kernels": "plain",
        "share_across_rows": False,
        "reduction": "all_reduce",
        "group_elements": 2**26,
        "cache_tokens": 32768,
        "merge_lora": False,
        "frozen_on_host": False,
        "signal_seconds": 300.0,
    },
}
"""How 7212ec3 trained, in keys that it did not have."""
UNKNOWN_TO_7212EC3 = {
    *("reward", "cost", "gold", "generation", "rl", "loss.kl", "loss.clip", "lora.lm_head"),
    *("model.max_image_tokens", "model.base", "model.template_date", "data.weight", "data.layout", "data.values"),
    *("data.where", "data.sheet", "data.mix", "data.sft", "data.sft_revision", "model.template_args", *REMOVED_KEYS),
    *(f"{section}.{key}" for section, keys in UNRECORDED.items() for key in keys),
}


def upgrade(content: Content, format: Format, place: object) -> Content:
    """Returns a stored document as this release would write it, or refuses one that a later release wrote."""
    try:
        found = content["predicate"][OUR_FIELD] if format == "receipt" else content
        version = int(found.get("format_version", 1))
        newest = RECIPE_VERSION if format in ("receipt", "recipe", "sweep") else FORMAT_VERSION
        if version > newest:
            problem = f"{place} has format_version {version}, and this Scorewright reads up to {newest}."
            raise NewerFormat(problem, "Upgrade Scorewright.", cause="newer_format")
        if version == 1 and format in FROM_VERSION_1:
            return FROM_VERSION_1[format](copy.deepcopy(content))
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
        raise BadInput(
            f"{place} is not a complete Scorewright {format}.", "Restore it from a good copy.", cause="bad_document"
        ) from error
    return content


def without_removed_keys(settings: Content, place: str) -> Content:
    """Takes a user's settings by dotted key. A removed key may still be given its last default."""
    for key in sorted(settings.keys() & REMOVED_KEYS.keys()):
        default, step = REMOVED_KEYS[key]
        with suppress(ValidationError):
            if TypeAdapter(type(default)).validate_python(settings[key]) == default:
                continue
        raise BadInput(
            f"{place}: {key} is no longer a key, and cannot be {settings[key]!r}.",
            f"Delete it. {step} To resume or replay a run that had it, use --source recorded.",
            cause="removed_key",
        )
    return {key: value for key, value in settings.items() if key not in REMOVED_KEYS}


def source_patterns(current: tuple[str, ...]) -> list[tuple[str, ...]]:
    """Returns each set of code files that a release took its source digest over. The second is that of 7212ec3."""
    return [current, ("harness/**/*.py", "trainer/**/*.py", "trainer/cards/*.md", "harness/pages/*.html")]


def _recipe(recipe: Content) -> Content:
    filled = {name: keys | (recipe.pop(name, None) or {}) for name, keys in UNRECORDED.items()}
    if str((recipe.get("lora") or {}).get("rank")).isdigit():  # a recipe file's values are still text
        filled["lora"] = {"lm_head": False} | recipe.pop("lora")
    return _without(filled | recipe, set(REMOVED_KEYS))


def _recipe_file(recipe: Content) -> Content:
    """A file with no version, or one that extends another, is a user's own."""
    is_a_runs = "format_version" in recipe and "extends" not in recipe
    return _recipe(recipe) | {"format_version": RECIPE_VERSION} if is_a_runs else recipe


def _receipt(statement: Content) -> Content:
    parameters = statement["predicate"]["buildDefinition"]["externalParameters"]
    record, written = statement["predicate"][OUR_FIELD], parameters["recipe"]
    for attempt in record["legs"]:
        attempt["compute"] = UNRECORDED["compute"] | attempt["compute"]
        attempt.setdefault("keep_best", written["checkpoint"]["keep_best"])
        if "training_sha256" not in attempt["source"]:
            attempt["source"]["training_sha256"] = attempt["source"]["sha256"]
            # If b4bd1a7 has resumed the run, it has added its own keys to the recipe.
            attempt["recipe"] = {"format_version": 1} | _without(written, UNKNOWN_TO_7212EC3)
    if record["data"]:
        record.setdefault("shares_prefix", True)
    parameters["recipe"], record["format_version"] = _recipe(dict(written)), RECIPE_VERSION
    return statement


def _sweep(plan: Content) -> Content:
    for run in plan["runs"]:
        run["recipe"] = _recipe(run["recipe"])
    return plan | {"format_version": RECIPE_VERSION}


def _parent_rows(rows: Content) -> Content:
    """b4bd1a7 guessed at the rows of a parent that had no record of them, and marked the guess."""
    for parent in rows["parents"]:
        if parent.pop("includes_unused", False):
            parent["rows"] = None
    return rows


def _evaluations(evaluations: list[Content]) -> None:
    """b4bd1a7 left the responses with no score out of an RL run's means. Any of them may have lacked a cost."""
    for each in evaluations:
        if "lambda" in each and "uncosted" not in each and (missing := each["unscored"]):
            share, cost = missing / each["rows"], each.get("cost", 0.0)
            each["cost"] = (1 - share) * cost + share * max(1.0, abs(cost))
            each["unsafe_share"] = (1 - share) * each.get("unsafe_share", 0.0) + share
            each["uncosted"], each["cost_std"] = missing, each.get("cost_std", 0.0)


def _evaluation(report: Content) -> Content:
    _evaluations([report, *report["history"]])
    return report


def _checkpoint(state: Content) -> Content:
    _evaluations(state.get("evaluations", []))
    return state


def _without(recipe: Content, names: set[str]) -> Content:
    """`names` are those of keys, or of whole sections."""
    kept = {section: keys for section, keys in recipe.items() if section not in names}
    for section, keys in kept.items():
        if isinstance(keys, dict):
            kept[section] = {key: value for key, value in keys.items() if f"{section}.{key}" not in names}
    return kept


FROM_VERSION_1: dict[Format, Callable[[Content], Content]] = {
    "receipt": _receipt,
    "recipe": _recipe_file,
    "sweep": _sweep,
    "parent rows": _parent_rows,
    "evaluation": _evaluation,
    "checkpoint": _checkpoint,
}
