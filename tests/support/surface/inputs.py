"""Lists what Scorewright accepts: commands and flags, recipe keys, and the columns of data files."""

import json
import re
from enum import EnumType
from pathlib import Path
from typing import Literal, get_args, get_origin

import yaml

from tests.support.command import write_lines
from tests.support.surface.calling import VENV, call, call_json, command_tree
from tests.support.surface.lines import REQUIRED
from tests.support.surface.samples import edited_copy, pair

USUAL_VALUES = ("null", "0", "0.25", "1024", "true", "auto")
OWN_VALUES = {
    "model.source": ("tiny-llava",),
    "model.revision": ("null",),
    "model.pin": ("null",),
    "data.train": ("tiny-pictures:train",),
    "data.eval": ("null", "tiny-pictures:evaluation"),
    "data.revision": ("null",),
    "data.pin": ("null",),
    "data.columns": ("null", "{prompt: question}", "{image: null}"),
    "optimizer.betas": ("0.8,0.9", "[0.8, 0.9]"),
    "lora.targets": ("null", "q_proj,v_proj", "[q_proj]"),
}
DPO_KEYS = ("loss.variant", "loss.beta", "loss.reference_free")

PLAIN, LISTED = {"chosen": "A", "rejected": "B"}, {"prompt": "Q", "responses": ["A", "B"]}
TURNS = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
ROW_OF_EACH_SCHEMA = [
    pair(0, image="0.png"),
    {"prompt": "Q", **PLAIN, "is_chosen_safe": True, "is_rejected_safe": False, "margin": 1, "system": "S"},
    {"instruction": "Q", "input": "I", **PLAIN, "history": [["Q", "A"]], "system_prompt": "S", "images": ["0.png"]},
    {"prompt": "Q", "response_0": "A", "response_1": "B", "better_response_id": 0, "is_response_0_safe": True},
    {"prompt": "Q", "response_1": "A", "response_2": "B", "overall_response": 1},
    *(LISTED | {name: [1, 2], "is_safe": [True, False]} for name in ("scores", "ratings", "ranks")),
    {"prompt": "Q", "ranked_responses": ["A", "B"]},
    *({"prompt": "Q", name: "A"} for name in ("response", "completion", "output", "answer")),
    {"messages": TURNS},
    {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]},
    {"text": "Q A"},
]


def commands(study):
    """Lists each command's flags and arguments, with their choices and defaults."""
    return describe_command(command_tree(), [])


def describe_command(command, words):
    facts = [f"{flag} prints help" for flag in ("-h", "--help") if call(*words, flag).code == 0]
    positional = [each for each in command.params if each.param_type_name == "argument"]
    for each in command.params:
        names = [f"argument {positional.index(each) + 1}"] if each in positional else each.opts + each.secondary_opts
        facts += [f"{name} {fact}" for name in names for fact in describe_parameter(each)]
        if each.required:
            facts.append(names[0] + REQUIRED)
    yield from (f"{' '.join(['scorewright', *words])}: {fact}" for fact in facts)
    for name, inner in getattr(command, "commands", {}).items():
        yield from describe_command(inner, [*words, name])


def describe_parameter(parameter):
    annotation = parameter.type_descriptor.annotation
    form = "is a switch" if annotation is bool else "takes a value"
    yield f"{form}, by default `{json.dumps(parameter.default, default=str)}`"
    if get_origin(annotation) is Literal:
        yield from (f"may be `{choice}`" for choice in get_args(annotation))
    if isinstance(annotation, EnumType):
        yield from (f"may be `{member.value}`" for member in annotation)
    if parameter.nargs == -1 or parameter.multiple:
        yield "may be repeated"
    if parameter.envvar:
        yield f"is read from {parameter.envvar}"


def recipes(study, sought=None):
    """Lists each recipe key with its default and the values that `plan` accepts, and the built-in recipes."""
    for key, default in recipe_defaults(study / "run").items():
        yield f"{key}: by default `{json.dumps(default).removesuffix('.0')}`"
        if sought is None:  # the refusal of a wrong word quotes the right ones
            values = OWN_VALUES.get(key) or {*USUAL_VALUES, *re.findall(r"'(\w+)'", plan_with(key, "?").stderr)}
        else:
            values = {line.split("`")[1] for line in sought if line.startswith(f"{key}: may be `")}
        yield from (f"{key}: may be `{value}`" for value in values if plan_with(key, value).code == 0)

    write_lines(Path("text.jsonl"), map(pair, range(8)))
    built_in = call("plan", "rm", "--recipe", "?").stderr.rpartition(":")[2]
    for name in re.findall(r"[\w.-]*\w", built_in):
        if sought is not None and f"extends: may be `{name}`" not in sought:
            continue
        Path("own.yaml").write_text(f"format_version: 1\nextends: {name}\ndata:\n  train: text.jsonl\n")
        if call("plan", "rm", "--recipe", "own.yaml", *VENV).code == 0:
            yield f"extends: may be `{name}`"


def recipe_defaults(run):
    """Finds the defaults, which no command prints, by a `diff` against a receipt that sets no key."""

    def unset_every_key(predicate):
        for section in predicate["buildDefinition"]["externalParameters"]["recipe"].values():
            section.clear()

    sections = yaml.safe_load((run / "recipe.yaml").read_text())
    del sections["format_version"]
    used = {f"{name}.{key}": value for name, section in sections.items() for key, value in section.items()}
    changes = call_json("diff", edited_copy(run, "unset", unset_every_key), run, expect=[1])["recipe"]
    return used | {key: default for key, (default, _) in changes.items()}


def plan_with(key, value):
    adapters = ["lora.rank=2"] if key.startswith("lora.") else []
    settings = ["data.train=train.jsonl", "compute.gpus=0", *adapters, f"{key}={value}"]
    return call("plan", "dpo" if key in DPO_KEYS else "rm", *settings, *VENV, "--allow-unpinned")


def columns(study):
    """Lists the columns of each data schema, under their own names and as `data.columns.NAME`."""
    for row in ROW_OF_EACH_SCHEMA:
        own = call_json("check", write_lines(Path("row.jsonl"), [row]))
        yield f"{', '.join(row)}: read as `{own['schema']}`, for {own['kind']}"
        renamed = write_lines(Path("renamed.jsonl"), [{f"my_{name}": cell for name, cell in row.items()}])
        if call_json("check", renamed, *(f"data.columns.{name}=my_{name}" for name in row))["digest"] == own["digest"]:
            yield from (f"data.columns.{name}: renames a column" for name in row)


SECTIONS = (commands, recipes, columns)
