"""Records a new sweep's plan, and turns a recorded plan into the requests that finish it."""

from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from core.base.errors import BadInput
from core.protocol.run_folder import RunFolder
from core.recipe.sources import with_sources
from harness.console.reporter import OnceReporter, Reporter
from harness.launch.options import LaunchOptions
from harness.launch.placement import place
from harness.launch.request import Origin, Request
from harness.provenance.input_locations import separate_moved
from harness.provenance.run_state import live_status
from harness.receipts.statement import Receipt
from harness.receipts.sweep import PlannedRun, SweepFolder, SweepPlan
from harness.training.new_request import request_for
from harness.training.resume.request import resume_request, with_execution_settings
from harness.training.run_lock import WAIT_OR_STOP
from harness.training.sweep.grid import Grid
from harness.training.sweep.messages import Queue, QueuedRun

DEVICE_OPTIONS = ("gpus", "gpu_ids", "cpu_ranks")
DEVICE_KEYS = ("compute.gpus=", "compute.cpu_ranks=")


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
    for live in (each for each in sweep.runs() if sweep.is_live or live_status(each)):
        raise BadInput(f"{sweep.root if sweep.is_live else live.root} is still running.", WAIT_OR_STOP)
    if options.nodes > 1:
        raise BadInput("a sweep cannot be resumed with --nodes.", "Resume each run by itself.")
    for key in (key for each in overrides if (key := each.partition("=")[0]) in plan.varied):
        raise BadInput(f"the sweep varies {key}, so it cannot be given for all its runs.", "Resume each run by itself.")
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
        raise BadInput(f"{sweep.plan} is not a complete plan.", "Restore it from a good copy.") from error
    return Queue(runs=queued, parallel=parallel or plan.parallel, is_new=False, stops_together=not plan.varied)


def _first_request(
    plan: SweepPlan, planned: PlannedRun, overrides: list[str], options: LaunchOptions, reporter: Reporter
) -> Request:
    moved, settings = separate_moved(overrides)
    recipe = with_sources(with_execution_settings(planned.recipe, settings), moved)
    recipe, placement = place(recipe, options, reporter)
    request = request_for(plan.kind, recipe, placement, [*planned.command, *settings], options)
    request.origin = Origin.model_validate(planned.origin) if planned.origin else None
    return request
