"""`scorewright plan`: what `train` would do with the same arguments."""

import shlex
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from core.architectures.shape import shape_of
from core.base.errors import NoResources
from core.data.schedule import Schedule
from core.protocol.torchrun import torchrun_options
from core.recipe.sources import logical_name
from harness.commands.plan.data_size import size_from_bytes, size_from_pin
from harness.commands.plan.rehearsal import Rehearser
from harness.console.reporter import Reporter, byte_size, plural
from harness.console.terminal import echo, echo_table
from harness.estimates.fit import room_for, settle_recomputing, shortfalls
from harness.estimates.needs import estimate
from harness.gpus.availability import survey
from harness.gpus.selection import choose
from harness.inputs.model import config_of
from harness.launch.request import Request
from harness.runtimes.registry import foresee_runtime
from harness.training.preflight import refuse_wrong_base

USUAL_GPU_GIB = 80
GPU_COUNTS = (1, 2, 4, 8)
LENGTHS_FROM = {
    "pin": "known from the data's pin",
    "bytes": "guessed from the rows' bytes",
    "tokens": "from the tokenised rows",
}
USES = {
    "weights": "weights",
    "optimizer": "optimizer state",
    "gradients": "gradients and communication buckets",
    "activations": "activations",
    "temporary": "temporaries of the backward pass or the update",
    "images": "decoded images",
    "cuda": "allowed for CUDA and NCCL",
}


def make_plan(
    request: Request, root: Path, gpu_gib: float | None, reporter: Reporter, rehearser: Rehearser | None = None
) -> dict[str, Any]:
    recipe, nodes = request.recipe, request.cluster.nodes
    config = config_of(recipe.model, reporter)
    refuse_wrong_base(request, config)
    shape = shape_of(config, request.kind, recipe.lora)
    data = size_from_pin(request, shape.image_tokens) or (
        rehearser.size_of_rows(shape.image_tokens)
        if rehearser
        else size_from_bytes(request, shape.image_tokens, reporter)
    )
    schedule = Schedule(recipe, data.rows)
    epochs, steps_left = divmod(schedule.steps, schedule.steps_per_epoch)
    workload = data.workload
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
    needs = estimate(shape, settled, nodes, workload)
    rehearsed = rehearser.rehearse(settled, config, shape, data) if rehearser else {}
    if room.gpu_bytes and needs.gpu_bytes <= room.gpu_bytes < rehearsed.get("rehearsed_gpu_bytes", 0):
        problems.append(
            NoResources(
                f"in the rehearsal each GPU needs {byte_size(rehearsed['rehearsed_gpu_bytes'])}: "
                f"{byte_size(room.gpu_bytes)} is too small.",
                "Raise compute.recompute_layers, or lower compute.micro_batch_tokens.",
            )
        )
    return {
        "model": logical_name(recipe.model.source),
        "steps": schedule.steps,
        "rows": data.rows,
        "batch_rows": recipe.train.batch_rows,
        "tokens": round(workload.mean_row * (epochs * data.rows + steps_left * recipe.train.batch_rows)),
        "trainable_parameters": shape.trainable,
        "frozen_parameters": shape.frozen,
        **asdict(needs),
        **rehearsed,
        "recompute_layers": settled.compute.recomputed,
        "gpu_bytes_by_count": {
            count: estimate(shape, each, nodes, workload).gpu_bytes for count, each in by_count.items()
        },
        "recompute_layers_by_count": {count: each.compute.recomputed for count, each in by_count.items()},
        "available": asdict(room) | {"gpu_is_assumed": is_assumed},
        "estimated": ["tokens", "gpu_bytes", "gpu_bytes_by_count", "host_bytes"],
        "fits": not problems,
        "problems": [{"problem": each.problem, "mend": each.hint} for each in problems],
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


def print_plan(plan: dict[str, Any], stderr: bool) -> None:
    room, launch = plan["available"], plan["launch"]
    rehearsal = plan.get("rehearsal")
    drops = "" if rehearsal and rehearsal["lengths_from"] == "tokens" else " before any drops"
    rows = [
        ("Model", plan["model"]),
        ("Updates", f"{plan['steps']:,}, of {plan['batch_rows']} rows each, from {plan['rows']:,}{drops}"),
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
    rows += _rehearsal_rows(plan) if rehearsal else []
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
    echo_table(rows, stderr)
    echo("\nBy these estimates it fits." if plan["fits"] else "\nBy these estimates it does not fit here:", stderr)
    for each in plan["problems"]:
        echo(f"- {each['problem']}\n  {each['mend']}", stderr)


def _rehearsal_rows(plan: dict[str, Any]) -> list[tuple[str, str]]:
    rehearsal = plan["rehearsal"]
    at_peak, tokens = rehearsal["at_peak"], " and ".join(f"{each:,}" for each in rehearsal["pass_tokens"])
    peak = f"{byte_size(sum(at_peak.values()))} {'on the GPU of' if plan['gpu_bytes'] else 'of tensors on'}"
    largest = "pass has" if len(rehearsal["pass_tokens"]) == 1 else "first and later passes have"
    rows = [("Rehearsed", f"{peak} the worst rank, rank {rehearsal['worst_rank']}")]
    rows += [("", f"  {byte_size(at_peak[use]):>8}  {words}") for use, words in USES.items() if at_peak.get(use)]
    rows.append(("", f"Its largest {largest} {tokens} tokens, {LENGTHS_FROM[rehearsal['lengths_from']]}."))
    if rehearsal["offloaded_bytes"]:
        rows.append(("", f"Each rank offloads {byte_size(rehearsal['offloaded_bytes'])} to host memory."))
    if plan["communicated_bytes"]:
        passes = "one pass" if rehearsal["passes"] == 1 else f"{rehearsal['passes']} passes"
        rows.append(("Communication", f"a rank sends {byte_size(plan['communicated_bytes'])} in an update of {passes}"))
        parts = f"{byte_size(rehearsal['sent_in_pass'])} in each pass, and {byte_size(rehearsal['sent_in_step'])} after"
        rows.append(("", f"  {parts} the optimizer's step"))
    return rows
