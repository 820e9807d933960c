"""`scorewright plan`: what `train` would do with the same arguments."""

import shlex
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from core.architectures.shape import Shape, shape_of
from core.base.errors import NoResources
from core.kinds import Kind
from core.recipe.sources import logical_name
from core.rows.schedule import Schedule
from harness.estimates.fit import capacity_for, resolve_auto, shortfalls
from harness.estimates.model_facts import facts_by_formula, needs_inspection, note_facts
from harness.estimates.needs import Companions, estimate
from harness.host.paths import RUNS, Stack
from harness.inputs.model import config_of, shared_stack
from harness.launch.gpus import candidates, choose, survey
from harness.launch.nvml import Gpu, GpuSurvey
from harness.launch.options import LaunchOptions, SweepOptions, refuse_parallel
from harness.launch.placement import gpu_host_for
from harness.launch.request import Request
from harness.launch.session import open_session
from harness.plan.data_size import describe_rl, planned_models, size_from_bytes, size_from_pin
from harness.plan.duration import expected_duration
from harness.plan.rehearsal import Rehearser
from harness.plan.report import plan_blocks
from harness.report.blocks import Chapter, CommandResult, Report, Text
from harness.report.reporter import Reporter
from harness.report.terminal import byte_size, plural
from harness.run.new_request import make_request
from harness.run.preflight import refuse_wrong_base
from harness.runtimes.registry import preview_runtime
from harness.sweep.grid import make_grid

DEFAULT_GPU_GIB = 80
GPU_COUNTS = (1, 2, 4, 8)


def report_plan(
    kind: Kind,
    recipe: str | None,
    overrides: list[str],
    out: Path | None,
    sweeping: SweepOptions,
    options: LaunchOptions,
    gpu_gib: float | None,
    rehearses: bool,
    reporter: Reporter,
) -> CommandResult:
    if options.nodes > 1:  # a plan needs only the node count, so the other flags get placeholders
        options = replace(options, node_rank=options.node_rank or 0, master=options.master or "NODE0", run_id="plan")
    if not sweeping.is_sweep:
        refuse_parallel(sweeping.parallel)
        request = make_request(kind, recipe, overrides, options, reporter)
        plan = make_plan(request, out or RUNS, gpu_gib, rehearses, reporter)
        return CommandResult(Report(plan_blocks(plan)), plan)
    grid = make_grid(kind, recipe, overrides, sweeping.vary or [], sweeping.seeds, options, reporter)
    runs, settings, chapters = list(grid.requests()), [], []
    for setting in grid.settings:
        plan = make_plan(setting.request, out or RUNS, gpu_gib, rehearses, reporter)
        settings.append({"overrides": setting.overrides, **plan})
        title = f"Each run with {' '.join(setting.overrides)}:" if sweeping.vary else "Each run:"
        chapters.append(Chapter(title, plan_blocks(plan)))
    total = Text(f"The sweep has {plural(len(runs), 'run')}, and each needs its own disk space.")
    return CommandResult(Report([*chapters, total]), {"runs": runs, "settings": settings})


def make_plan(
    request: Request, root: Path, gpu_gib: float | None, rehearses: bool, reporter: Reporter
) -> dict[str, Any]:
    """Reference: json > plan

    - `fits`, `problems`: whether the run fits, and if not, each `problem` with the way to `mend` it.
    - `model`, `stack`, `shares_prefix`, `trainable_parameters`, `frozen_parameters`: the model.
    - `steps`, `rows`, `batch_rows`, `tokens`: the work.
    - `precision`, `zero_stage`, `micro_batch_tokens`, `recompute_layers`: those keys, resolved.
    - `gpu_bytes`, `host_bytes`: the memory of each GPU, and of each node.
    - `gpu_bytes_by_count`, `recompute_layers_by_count`, `zero_stage_by_count`: the same run on other numbers of GPUs.
    - `disk_bytes`, `checkpoint_bytes`, `checkpoints_on_disk`, `export_bytes`: the disk, and what takes it.
    - `available`: this host's `gpu_bytes`, `host_bytes` and `disk_bytes`, and whether `gpu_is_assumed`.
    - `time`: the run's `seconds`, and an update's `update_seconds`, `compute_seconds` and `communication_seconds`. They
      rest on its `passes`, `update_flops` and `update_bytes`, and on a `gpu` and `link`, which `is_assumed` says are
      not this host's. `step_seconds` is an update's too, except in RL.
    - `time.rl`: a step's `sampling_seconds`, `scoring_seconds`, `parking_seconds` and `training_seconds`, and how many
      `sequences_at_once` a rank samples.
    - `estimated`: which of these keys are estimates.
    - `launch`: the `runtime`, `devices`, `gpu_uuids`, `threads_per_rank` and `command`.
    - `rl`: the `responses`, `max_new_tokens`, `updates_per_step`, `reference`, `scorer_parameters`,
      `critic_trainable_parameters`, `frozen_on_host`, `cache_tokens`, `merge_lora` and `kv_cache_bytes`.
    - `runs`, `settings`: for a sweep, in place of all those. Each setting has its `overrides`, and its plan's keys.
    """
    config = config_of(request.recipe.model, reporter)
    refuse_wrong_base(request, config)
    rl = planned_models(request, config, reporter) if request.kind.is_rl else None
    stack = shared_stack(request.recipe.model, rl.configs if rl else {request.recipe.model.source: config}, reporter)
    if not (rehearses or needs_inspection(stack)):  # then no runtime is needed
        shape, companions = (
            shape_of(config, request.kind, request.recipe.lora),
            rl.companions(facts_by_formula) if rl else None,
        )
        return _plan(request, stack, shape, companions, None, root, gpu_gib, reporter)
    with open_session() as session:
        rehearser = Rehearser(request, config, stack, session, rl)
        note_facts(rehearser.facts, "The model", reporter, is_training=True)
        shape, companions = rehearser.facts.shape, rl.companions(rehearser.inspect) if rl else None
        return _plan(request, stack, shape, companions, rehearser if rehearses else None, root, gpu_gib, reporter)


def _plan(
    request: Request,
    stack: Stack,
    shape: Shape,
    companions: Companions | None,
    rehearser: Rehearser | None,
    root: Path,
    gpu_gib: float | None,
    reporter: Reporter,
) -> dict[str, Any]:
    recipe, nodes = request.recipe, request.cluster.nodes
    data = size_from_pin(request, shape) or (
        rehearser.size_of_rows() if rehearser else size_from_bytes(request, shape, reporter)
    )
    schedule = Schedule(recipe, data.rows)
    epochs, steps_left = divmod(schedule.steps, schedule.steps_per_epoch)
    workload = replace(data.workload, rl=companions)
    new_tokens = (recipe.generation.responses or 1) * recipe.generation.max_new_tokens if companions else 0
    room = capacity_for(request, root)
    is_assumed = bool(recipe.compute.gpus) and (gpu_gib is not None or room.gpu_bytes is None)
    if is_assumed:
        # CUDA can use about 99% of a GPU's nominal memory.
        room = replace(room, gpu_bytes=int(0.99 * (gpu_gib or DEFAULT_GPU_GIB) * 2**30))
    problems = shortfalls(shape, recipe, nodes, workload, room)
    settled = resolve_auto(shape, recipe, nodes, workload, room)
    by_count = {
        count: resolve_auto(shape, recipe.changed("compute", gpus=count), nodes, workload, room)
        for count in (GPU_COUNTS if recipe.compute.gpus else ())
    }
    needs = estimate(shape, settled, nodes, workload)
    found = survey()
    gpus = [] if is_assumed or not recipe.compute.gpus else _likely_gpus(request, found)
    duration = expected_duration(shape, settled, nodes, workload, gpus, found)
    rehearsed = rehearser.rehearse(settled, data) if rehearser else {}
    if room.gpu_bytes and needs.gpu_bytes <= room.gpu_bytes < rehearsed.get("rehearsed_gpu_bytes", 0):
        problems.append(
            NoResources(
                f"in the rehearsal each GPU needs {byte_size(rehearsed['rehearsed_gpu_bytes'])}: "
                f"{byte_size(room.gpu_bytes)} is too small.",
                "Lower compute.micro_batch_tokens"
                + ", or raise compute.recompute_layers" * (settled.compute.recomputed < shape.layers)
                + ".",
                cause="gpu_too_small",
            )
        )
    return {
        "model": logical_name(recipe.model.source),
        "stack": stack.name,
        "shares_prefix": shape.shares_prefix,
        "steps": schedule.steps,
        "rows": data.rows,
        "batch_rows": recipe.train.batch_rows,
        "tokens": round((workload.mean_row + new_tokens) * (epochs * data.rows + steps_left * recipe.train.batch_rows)),
        "trainable_parameters": shape.trainable,
        "frozen_parameters": shape.frozen,
        **asdict(needs),
        **rehearsed,
        **({"rl": describe_rl(shape, settled, nodes, workload, companions)} if companions else {}),
        "precision": recipe.train.precision,
        "zero_stage": settled.compute.zero_stage,
        "micro_batch_tokens": settled.compute.max_tokens,
        "time": duration and asdict(duration) | {"seconds": duration.step_seconds * schedule.steps},
        "recompute_layers": settled.compute.recomputed,
        "gpu_bytes_by_count": {
            count: estimate(shape, each, nodes, workload).gpu_bytes for count, each in by_count.items()
        },
        "recompute_layers_by_count": {count: each.compute.recomputed for count, each in by_count.items()},
        "zero_stage_by_count": {count: each.compute.zero_stage for count, each in by_count.items()},
        "available": asdict(room) | {"gpu_is_assumed": is_assumed},
        "estimated": ["tokens", "gpu_bytes", "gpu_bytes_by_count", "host_bytes", "time"],
        "fits": not problems,
        "problems": [{"problem": each.problem, "mend": each.hint} for each in problems],
        "launch": _launch(request, stack),
    }


def _likely_gpus(request: Request, found: GpuSurvey) -> list[Gpu]:
    """Returns those that the run would take now or, if too few are idle, some that it could wait for."""
    try:
        return choose(request.gpu_requirements, found)
    except NoResources:
        return candidates(request.gpu_requirements, found)[: request.gpu_requirements.count]


def _launch(request: Request, stack: Stack) -> dict[str, Any]:
    compute, placement = request.recipe.compute, request.placement
    uuids, devices = [], plural(compute.ranks_per_node, "CPU rank")
    if compute.gpus:
        try:
            uuids = [str(gpu.uuid) for gpu in choose(request.gpu_requirements, survey())]
            devices = ", ".join(uuids)
        except NoResources as error:
            devices = f"not available now: {error.problem.splitlines()[0]}"
    return {
        "runtime": preview_runtime(
            placement.runtime, placement.allow_unpinned, stack, gpu_host_for(request.recipe), request.cluster.nodes > 1
        ),
        "devices": devices,
        "gpu_uuids": uuids,
        "threads_per_rank": compute.threads,
        "command": shlex.join(["torchrun", *request.cluster.torchrun_options(compute, "FREE"), "trainer"]),
    }
