"""Turns --vary and --seeds into a sweep's plan, and a recorded plan into the requests that finish it.

Reference: commands > train > Sweeps

`--vary` and `--seeds` make a sweep of at most 256 runs, on one node. A comma inside brackets or quotes belongs to its
value, as in `--vary 'optimizer.betas=[0.9,0.95],[0.9,0.999]'`. Every run's recipe is checked before the first starts.

A folder of runs is a MODEL that stands for all of them: `eval runs/lr` compares them, and `score runs/lr/lr-1e-5` uses
one setting's seeds as an ensemble. It is refused until all its runs have finished.
"""

import math
import re
from collections import Counter
from dataclasses import dataclass, fields, replace
from itertools import product
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from core.base.errors import BadInput
from core.kinds import Kind
from core.recipe.sources import is_source_key, with_sources
from core.stored.run_folder import RunFolder
from harness.launch.detached import WAIT_OR_STOP, is_live
from harness.launch.options import LaunchOptions
from harness.launch.placement import place
from harness.launch.request import RecipeOrigin, Request
from harness.provenance.input_locations import separate_moved
from harness.receipts.statement import Receipt
from harness.receipts.sweep import PlannedRun, SweepFolder, SweepPlan
from harness.report.reporter import OnceReporter, Reporter
from harness.run.new_request import make_request, request_for
from harness.run.resume_request import resume_request, with_execution_settings
from harness.sweep.messages import Queue, QueuedRun

SEED = "train.seed"
MAX_RUNS = 256
MAX_VALUE_CHARACTERS = 32
VALUE_PART = re.compile(r""""[^"]*"|'[^']*'|.""", re.DOTALL)
DEVICE_OPTIONS = ("gpus", "gpu_ids", "cpu_ranks")
DEVICE_KEYS = ("compute.gpus=", "compute.cpu_ranks=")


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
        raise BadInput(
            "--vary and --seeds cannot be used with --nodes.", "Start each run by itself.", cause="sweep_with_nodes"
        )
    axes = [_parse_axis(each) for each in vary] + ([] if seeds is None else [(SEED, split_values(seeds))])
    given = Counter([*(key for key, _ in axes), *{each.partition("=")[0] for each in overrides}])
    if key := next((key for key, count in given.items() if count > 1), None):
        problem = "--seeds cannot be used with train.seed." if key == SEED and seeds else f"{key} is given twice."
        raise BadInput(problem, f"Give all its values in one place, as in --vary {key}=A,B.", cause="varied_twice")
    values = dict(axes)
    if (count := math.prod(map(len, values.values()))) > MAX_RUNS:
        raise BadInput(
            f"the grid has {count:,} runs, and a sweep may have {MAX_RUNS}.",
            "Vary fewer values.",
            cause="too_many_runs",
        )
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
        if same := next((each for each in settings if each.request.recipe == request.recipe), None):
            raise BadInput(
                f"{' '.join(same.overrides)} and {' '.join(own)} are the same run.",
                "Give each value once.",
                cause="same_run",
            )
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
        raise BadInput(
            f"--vary {text!r} is not KEY=A,B,C.", "Write it like --vary optimizer.lr=1e-5,3e-5.", cause="not_key_values"
        )
    return key, values


def _parse_seeds(words: list[str]) -> list[int]:
    if not all(re.fullmatch(r"[0-9]{1,18}", word) for word in words) or len({*map(int, words)}) < len(words):
        raise BadInput(
            f"--seeds {','.join(words)!r} is not a list of different whole numbers.",
            "Write it like 1,2,3.",
            cause="bad_seeds",
        )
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


def plan_sweep(grid: Grid, options: LaunchOptions, parallel: int | None) -> tuple[SweepPlan, Queue]:
    # --seeds alone trains in sequence, or with --detach starts every run before it returns.
    starts_all = parallel is None and not grid.varied and options.detach
    if parallel is None and not grid.varied:
        parallel = 1
    requests, flags = grid.requests(), len(options.words())
    kept = replace(options, detach=False, sign_key=options.sign_key and options.sign_key.resolve())
    plan = SweepPlan(
        kind=grid.settings[0].request.kind,
        varied=grid.varied,
        parallel=parallel,
        options={name: str(value) if isinstance(value, Path) else value for name, value in _given(kept).items()},
        runs=[
            PlannedRun(
                name=name,
                recipe=request.recipe,
                command=_without_flags(request.command, flags, has_seed=bool(grid.seeds)),
                origin=request.origin.model_dump(mode="json") if request.origin else None,
            )
            for name, request in requests.items()
        ],
    )
    queued = [QueuedRun(name=name, request=request) for name, request in requests.items()]
    return plan, Queue(
        runs=queued, parallel=parallel, is_new=True, stops_together=not grid.varied, starts_all=starts_all
    )


def _without_flags(command: list[str], flags: int, has_seed: bool) -> list[str]:
    end = len(command) - has_seed
    return [*command[: end - flags], *command[end:]]


def _given(options: LaunchOptions) -> dict[str, Any]:
    return {each.name: value for each in fields(options) if (value := getattr(options, each.name)) != each.default}


def resume_sweep(
    sweep: SweepFolder,
    overrides: list[str],
    options: LaunchOptions,
    parallel: int | None,
    allow_changed_environment: bool,
    reporter: Reporter,
) -> Queue:
    """Resumes the runs that began, and starts the others. Flags that are not given keep the plan's values."""
    plan, once = SweepPlan.read(sweep.plan), OnceReporter(reporter)
    folders: list[RunFolder | SweepFolder] = [sweep, *sweep.runs()]
    if live := next(filter(is_live, folders), None):
        raise BadInput(f"{live.root} is still running.", WAIT_OR_STOP, cause="run_is_live")
    if options.nodes > 1:
        raise BadInput(
            "a sweep cannot be resumed with --nodes.", "Resume each run by itself.", cause="sweep_with_nodes"
        )
    keys = (each.partition("=")[0] for each in overrides)
    if key := next((key for key in keys if key in plan.varied), None):
        raise BadInput(
            f"the sweep varies {key}, so it cannot be given for all its runs.",
            "Resume each run by itself.",
            cause="key_is_varied",
        )
    given = _given(options)
    names_devices = given.keys() & DEVICE_OPTIONS or any(each.startswith(DEVICE_KEYS) for each in overrides)
    recorded = {name: value for name, value in plan.options.items() if not (names_devices and name in DEVICE_OPTIONS)}
    queued = []
    try:
        options = TypeAdapter(LaunchOptions).validate_python(recorded | given)
        for planned in plan.runs:
            run = RunFolder(sweep.root / planned.name)
            if not run.receipt.exists():
                queued.append(
                    QueuedRun(name=planned.name, request=_first_request(plan, planned, overrides, options, once))
                )
            elif (receipt := Receipt.read(run.receipt)).record.status != "finished":
                request = resume_request(run, receipt, overrides, options, once, allow_changed_environment)
                queued.append(QueuedRun(name=planned.name, request=request, attempt=len(receipt.record.attempts) + 1))
    except ValidationError as error:
        raise BadInput(
            f"{sweep.plan} is not a complete plan.", "Restore it from a good copy.", cause="damaged_plan"
        ) from error
    return Queue(runs=queued, parallel=parallel or plan.parallel, is_new=False, stops_together=not plan.varied)


def _first_request(
    plan: SweepPlan, planned: PlannedRun, overrides: list[str], options: LaunchOptions, reporter: Reporter
) -> Request:
    moved, settings = separate_moved(overrides)
    recipe = with_sources(with_execution_settings(planned.recipe, settings), moved)
    recipe, placement = place(recipe, options, reporter)
    request = request_for(plan.kind, recipe, placement, [*planned.command, *settings], options)
    request.origin = RecipeOrigin.model_validate(planned.origin) if planned.origin else None
    return request
