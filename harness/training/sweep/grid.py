"""Turns --vary and --seeds into a request for each run, and names the runs' folders."""

import math
import re
from collections import Counter
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from core.base.errors import BadInput
from core.recipe.schema import Kind
from core.recipe.sources import is_source_key
from harness.console.reporter import OnceReporter, Reporter
from harness.launch.options import LaunchOptions
from harness.launch.request import Request
from harness.training.new_request import make_request

SEED = "train.seed"
MAX_RUNS = 256
MAX_VALUE_CHARACTERS = 32
VALUE_PART = re.compile(r""""[^"]*"|'[^']*'|.""", re.DOTALL)


@dataclass(frozen=True)
class Setting:
    """One point of the grid, before the seeds."""

    name: str
    overrides: list[str]
    request: Request


@dataclass(frozen=True)
class Grid:
    varied: list[str]
    settings: list[Setting]
    seeds: list[int]

    def requests(self) -> dict[str, Request]:
        """Returns each run's request by its folder. A setting's seeds share a folder, which is then an ensemble."""
        if not self.seeds:
            return {each.name: each.request for each in self.settings}
        return {
            Path(each.name, f"seed-{seed}").as_posix(): each.request.model_copy(
                update={
                    "recipe": each.request.recipe.changed("train", seed=seed),
                    "command": [*each.request.command, f"{SEED}={seed}"],
                }
            )
            for each, seed in product(self.settings, self.seeds)
        }


def make_grid(
    kind: Kind,
    recipe: str | None,
    overrides: list[str],
    vary: list[str],
    seeds: str | None,
    options: LaunchOptions,
    reporter: Reporter,
) -> Grid:
    """Resolves and checks every run's recipe, so that a bad value is refused before any run starts."""
    if options.nodes > 1:
        raise BadInput("--vary and --seeds cannot be used with --nodes.", "Start each run by itself.")
    axes = [_parse_axis(each) for each in vary] + ([] if seeds is None else [(SEED, split_values(seeds))])
    given = Counter([*(key for key, _ in axes), *{each.partition("=")[0] for each in overrides}])
    for key in (key for key, count in given.items() if count > 1):
        problem = "--seeds cannot be used with train.seed." if key == SEED and seeds else f"{key} is given twice."
        raise BadInput(problem, f"Give all its values in one place, as in --vary {key}=A,B.")
    values = dict(axes)
    if (count := math.prod(map(len, values.values()))) > MAX_RUNS:
        raise BadInput(f"the grid has {count:,} runs, and a sweep may have {MAX_RUNS}.", "Vary fewer values.")
    seed_values = _parse_seeds(values.pop(SEED, []))
    settings: list[Setting] = []
    once = OnceReporter(reporter)
    for parts in product(*(list(zip(each, _names_of(key, each, values), strict=True)) for key, each in values.items())):
        own = [f"{key}={value}" for key, (value, _) in zip(values, parts, strict=True)]
        try:
            request = make_request(kind, recipe, [*overrides, *own], options, once)
        except BadInput as error:
            error.problem = f"with {' '.join(own)}: {error.problem}" if own else error.problem
            raise
        for same in (each for each in settings if each.request.recipe == request.recipe):
            raise BadInput(f"{' '.join(same.overrides)} and {' '.join(own)} are the same run.", "Give each value once.")
        settings.append(Setting("_".join(name for _, name in parts), own, request))
    return Grid(list(values), settings, seed_values)


def split_values(text: str) -> list[str]:
    """Splits at the commas that are outside brackets and quotes, so that a value may be a list or an expression."""
    values, depth = [""], 0
    for part in VALUE_PART.findall(text):
        depth += (part in ("[", "{", "(")) - (part in ("]", "}", ")"))
        if part == "," and depth <= 0:
            values.append("")
        else:
            values[-1] += part
    return [each.strip() for each in values]


def _parse_axis(text: str) -> tuple[str, list[str]]:
    key, _, rest = text.partition("=")
    if not key or not all(values := split_values(rest)):
        raise BadInput(f"--vary {text!r} is not KEY=A,B,C.", "Write it like --vary optimizer.lr=1e-5,3e-5.")
    return key, values


def _parse_seeds(words: list[str]) -> list[int]:
    if not all(re.fullmatch(r"[0-9]{1,18}", word) for word in words) or len({*map(int, words)}) < len(words):
        raise BadInput(f"--seeds {','.join(words)!r} is not a list of different whole numbers.", "Write it like 1,2,3.")
    return list(map(int, words))


def _names_of(key: str, values: list[str], all_keys: dict[str, list[str]]) -> list[str]:
    """Returns a part of a folder's name for each value, such as lr-1e-5. Values that would look alike are numbered."""
    last = key.rpartition(".")[2]
    is_ambiguous = sum(each.rpartition(".")[2] == last for each in all_keys) > 1
    shown = [Path(each).name if is_source_key(key) else each for each in values]
    names = [_plain(each)[:MAX_VALUE_CHARACTERS] for each in shown]
    if not all(names) or len({each.lower() for each in names}) < len(names):
        names = [f"{number}-{name}".rstrip("-") for number, name in enumerate(names, start=1)]
    return [f"{_plain(key if is_ambiguous else last).lstrip('.+-') or 'key'}-{name}" for name in names]


def _plain(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]+", "+", text).strip("+")
