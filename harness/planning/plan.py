"""`scorewright plan`: what `train` would do with the same arguments."""

import shlex
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from harness.gpus.availability import survey
from harness.gpus.choosing import choose
from harness.inputs.model import config_of
from harness.planning.fitting import room_for, settle_recomputing, shortfalls
from harness.planning.needs import Workload, estimate
from harness.planning.shape import shape_of
from harness.planning.sizing import size_of_data
from harness.preflight import refuse_wrong_base
from harness.reporting import Reporter, byte_size, plural
from harness.request import Request
from harness.runtimes.choosing import foresee_runtime
from harness.terminal import say, say_table
from trainer.errors import NoResources
from trainer.recipe.sources import logical_name
from trainer.schedule import Schedule
from trainer.torchrun import torchrun_options

USUAL_GPU_GIB = 80
GPU_COUNTS = (1, 2, 4, 8)


def make_plan(request: Request, root: Path, gpu_gib: float | None, reporter: Reporter) -> dict[str, Any]:
    recipe, nodes = request.recipe, request.cluster.nodes
    config = config_of(recipe.model, reporter)
    refuse_wrong_base(request, config)
    shape = shape_of(config, request.kind, recipe.lora)
    data = size_of_data(request, shape.image_tokens, reporter)
    schedule = Schedule(recipe, data.rows)
    epochs, steps_left = divmod(schedule.steps, schedule.steps_per_epoch)
    workload = Workload(data.longest_row_tokens, data.mean_row_tokens)
    room = room_for(request, root)
    is_assumed = bool(recipe.compute.gpus) and (gpu_gib is not None or room.gpu_bytes is None)
    if is_assumed:
        # What CUDA can use of a GPU that is sold as this size.
        room = replace(room, gpu_bytes=int(0.99 * (gpu_gib or USUAL_GPU_GIB) * 2**30))
    problems = shortfalls(shape, recipe, nodes, workload, room)
    settled = settle_recomputing(shape, recipe, nodes, workload, room)
    by_count = {
        count: settle_recomputing(shape, recipe.changed("compute", gpus=count), nodes, workload, room)
        for count in (GPU_COUNTS if recipe.compute.gpus else ())
    }
    return {
        "model": logical_name(recipe.model.source),
        "steps": schedule.steps,
        "rows": data.rows,
        "batch_rows": recipe.train.batch_rows,
        "tokens": data.mean_row_tokens * (epochs * data.rows + steps_left * recipe.train.batch_rows),
        "trainable_parameters": shape.trainable,
        "frozen_parameters": shape.frozen,
        **asdict(estimate(shape, settled, nodes, workload)),
        "recompute_layers": settled.compute.recomputed,
        "gpu_bytes_by_count": {
            count: estimate(shape, each, nodes, workload).gpu_bytes for count, each in by_count.items()
        },
        "recompute_layers_by_count": {count: each.compute.recomputed for count, each in by_count.items()},
        "available": asdict(room) | {"gpu_is_assumed": is_assumed},
        "estimated": ["tokens", "gpu_bytes", "gpu_bytes_by_count", "host_bytes"],
        "fits": not problems,
        "problems": [{"problem": each.problem, "mend": each.mend} for each in problems],
        "launch": _launch(request),
    }


def _launch(request: Request) -> dict[str, Any]:
    compute = request.recipe.compute
    uuids, devices = [], plural(compute.ranks_per_node, "CPU rank")
    if compute.gpus:
        try:
            uuids = [str(gpu.uuid) for gpu in choose(request.wanted_gpus, survey())]
            devices = ", ".join(uuids)
        except NoResources as error:
            devices = f"not now: {error.problem.splitlines()[0]}"
    return {
        "runtime": foresee_runtime(
            request.runtime, request.allow_unpinned, request.cluster.nodes > 1, bool(compute.gpus)
        ),
        "devices": devices,
        "gpu_uuids": uuids,
        "threads_per_rank": compute.threads,
        "command": shlex.join(["torchrun", *torchrun_options(request.cluster, compute, "FREE"), "trainer"]),
    }


def say_plan(plan: dict[str, Any], aside: bool) -> None:
    room, launch = plan["available"], plan["launch"]
    rows = [
        ("Model", plan["model"]),
        ("Updates", f"{plan['steps']:,}, of {plan['batch_rows']} rows each, from {plan['rows']:,} before any drops"),
        ("Tokens", f"about {plan['tokens']:,} (estimate)"),
        ("Parameters", f"{plan['trainable_parameters']:,} train, {plan['frozen_parameters']:,} are frozen"),
    ]
    if plan["gpu_bytes"]:
        each_gpu = f"about {byte_size(plan['gpu_bytes'])} each (estimate), of {byte_size(room['gpu_bytes'])}"
        whose = "an assumed GPU, see --gpu-memory" if room["gpu_is_assumed"] else "this host's"
        rows.append(("GPU memory", f"{each_gpu} ({whose})"))
        for count, needed in plan["gpu_bytes_by_count"].items():
            verdict = "fits" if needed <= room["gpu_bytes"] else "too small"
            if layers := plan["recompute_layers_by_count"][count]:
                verdict += f", recomputing {plural(layers, 'layer')}"
            rows.append(("", f"  on {plural(count, 'GPU')}: {byte_size(needed)}, {verdict}"))
    count, size = plan["checkpoints_on_disk"], byte_size(plan["checkpoint_bytes"])
    checkpoints = f"{count} checkpoints of {size} (one more than are kept)" if count else "no checkpoints"
    rows += [
        ("Host memory", f"about {byte_size(plan['host_bytes'])} (estimate), of {byte_size(room['host_bytes'])}"),
        ("Disk", f"{byte_size(plan['disk_bytes'])}, of {byte_size(room['disk_bytes'])} free"),
        ("", f"  {checkpoints}, and a model of {byte_size(plan['export_bytes'])}"),
        ("Recomputed", f"the activations of {plural(plan['recompute_layers'], 'layer')}"),
        ("Runtime", launch["runtime"]),
        ("Devices", launch["devices"]),
        ("Launch", f"{launch['command']}, with {plural(launch['threads_per_rank'], 'thread')} a rank"),
    ]
    say_table(rows, aside)
    say("\nBy these estimates it fits." if plan["fits"] else "\nBy these estimates it does not fit here:", aside)
    for each in plan["problems"]:
        say(f"- {each['problem']}\n  {each['mend']}", aside)
