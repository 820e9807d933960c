"""Puts a plan into words."""

import math
from typing import Any

from harness.report.blocks import Block, Table, Text
from harness.report.terminal import byte_size, plural

LENGTHS_FROM = {
    "pin": "known from the data's pin",
    "bytes": "guessed from the rows' bytes",
    "tokens": "from the tokenized rows",
}
LINKS = {"nvlink": "NVLink", "pcie": "PCIe", "sockets": "PCIe between CPUs", "network": "a network of 100 Gbit/s"}
STAGES = {2: "ZeRO-2, with whole weights on each rank", 3: "ZeRO-3, with the weights sharded too"}
SAMPLING = "; each rank gathers the policy to sample"
USES = {
    "weights": "weights",
    "gathered": "weights that are gathered from their shards",
    "frozen": "frozen models",
    "kv_cache": "KV cache, and generation's temporaries",
    "optimizer": "optimizer state",
    "gradients": "gradients and communication buckets",
    "activations": "activations",
    "temporary": "temporaries of the backward pass or the update",
    "images": "decoded images",
    "cuda": "allowance for CUDA and NCCL",
}


def plan_blocks(plan: dict[str, Any]) -> list[Block]:
    available, launch = plan["available"], plan["launch"]
    is_one_node = "--nnodes=1" in launch["command"].split()  # its ranks are started without torchrun itself
    rehearsal = plan.get("rehearsal")
    drops = "" if rehearsal and rehearsal["lengths_from"] == "tokens" else ", before any are dropped"
    rows = [
        ("Model", f"{plan['model']}, on the {plan['stack']} stack"),
        ("Updates", f"{plan['steps']:,}, of {plan['batch_rows']} rows each, from {plan['rows']:,} rows{drops}"),
        ("Tokens", f"about {plan['tokens']:,} (estimate)"),
        ("Parameters", f"{plan['trainable_parameters']:,} trainable, {plan['frozen_parameters']:,} frozen"),
    ]
    if "rl" in plan:
        rows[1:3] = _rl_rows(plan, drops)
    if plan["gpu_bytes"]:
        each_gpu = f"about {byte_size(plan['gpu_bytes'])} each (estimate), of {byte_size(available['gpu_bytes'])}"
        whose = "assumed; --gpu-memory sets the nominal size" if available["gpu_is_assumed"] else "this host's"
        rows.append(("GPU memory", f"{each_gpu} ({whose})"))
        for count, needed in plan["gpu_bytes_by_count"].items():
            verdict = "fits" if needed <= available["gpu_bytes"] else "too small"
            if plan["zero_stage_by_count"][count] == 3:
                verdict += " under ZeRO-3"
            if layers := plan["recompute_layers_by_count"][count]:
                verdict += f", recomputing {plural(layers, 'layer')}"
            where = plural(count, "GPU") + " of each node" * (not is_one_node)
            rows.append(("", f"  on {where}: {byte_size(needed)}, {verdict}"))
    rows += _rehearsal_rows(plan) if rehearsal else []
    count, size = plan["checkpoints_on_disk"], byte_size(plan["checkpoint_bytes"])
    checkpoints = (
        f"{count} checkpoints of {size} ({count - 1} kept, and 1 being written)" if count else "no checkpoints"
    )
    rows += [
        ("Host memory", f"about {byte_size(plan['host_bytes'])} (estimate), of {byte_size(available['host_bytes'])}"),
        ("Disk", f"{byte_size(plan['disk_bytes'])}, of {byte_size(available['disk_bytes'])} free"),
        ("", f"  {checkpoints}, and a model of {byte_size(plan['export_bytes'])}"),
        (
            "Recomputed",
            f"the activations of {plural(layers, 'layer')}" if (layers := plan["recompute_layers"]) else "nothing",
        ),
        ("Sharding", STAGES[plan["zero_stage"]] + SAMPLING * (plan["zero_stage"] == 3 and "rl" in plan)),
        ("Micro-batch", f"up to {plan['micro_batch_tokens']:,} tokens, in {plan['precision']}"),
        *(_time_rows(plan["time"]) if plan["time"] else []),
        ("Runtime", launch["runtime"]),
        ("Devices", launch["devices"]),
        (
            "Launch",
            f"{'like ' * is_one_node}{launch['command']}, with {plural(launch['threads_per_rank'], 'thread')} per rank",
        ),
    ]
    verdict = "The run is estimated to fit." if plan["fits"] else "The run is estimated not to fit here:"
    return [Table(rows), Text(verdict), *(Text(f"- {each['problem']}\n  {each['mend']}") for each in plan["problems"])]


def _time_rows(time: dict[str, Any]) -> list[tuple[str, str]]:
    where = time["gpu"] + (f", over {LINKS[time['link']]}" if time["link"] else "")
    parts = f"{time['compute_seconds']:.2f} s of arithmetic"
    if time["link"]:
        sent = byte_size(time["update_bytes"])
        parts += f", which overlaps {time['communication_seconds']:.2f} s to send {sent}"
    seconds = time["seconds"]
    whole = f"{seconds / 3600:.1f} h" if seconds >= 3600 else f"{math.ceil(seconds / 60)} min"
    update = f"a mean update, of {'one micro-batch' if time['passes'] == 1 else str(time['passes']) + ' micro-batches'}"
    return [
        (
            "Time",
            f"{'up to ' * bool(time['rl'])}about {whole} (estimate), on {where}{' (assumed)' * time['is_assumed']}",
        ),
        *(_step_rows(time["step_seconds"], time["rl"]) if time["rl"] else []),
        ("", f"  {'Training takes ' * bool(time['rl'])}{time['update_seconds']:.2f} s for {update}: {parts}"),
        ("", "  The rates are unchecked, and images, evaluations and saves take extra time."),
    ]


def _step_rows(seconds: float, step: dict[str, Any]) -> list[tuple[str, str]]:
    by_part = {name: step[f"{name}_seconds"] for name in ("sampling", "scoring", "parking", "training")}
    names = {"parking": "copying from host memory"}
    parts = ", ".join(f"{each:.1f} s of {names.get(name, name)}" for name, each in by_part.items() if each)
    at_once = plural(step["sequences_at_once"], "sequence")
    return [
        ("", f"  {seconds:.1f} s for a step whose responses all run to their limit: {parts}"),
        ("", f"  Each rank samples {at_once} at once, and is assumed to replay a CUDA graph."),
    ]


def _rl_rows(plan: dict[str, Any], drops: str) -> list[tuple[str, str]]:
    rl = plan["rl"]
    each_step = f"{plural(plan['batch_rows'], 'prompt')} and {plural(rl['updates_per_step'], 'update')} each"
    where = ", waiting in host memory" if rl["frozen_on_host"] else ""
    reference = {"none": "none", "base": "the policy's own base", "copy": f"a frozen copy of the policy{where}"}
    critics = " and ".join(f"{each:,}" for each in rl["critic_trainable_parameters"])
    return [
        ("Steps", f"{plan['steps']:,}, of {each_step}, from {plan['rows']:,} rows{drops}"),
        ("Responses", f"{rl['responses']} to each prompt, of up to {rl['max_new_tokens']:,} tokens"),
        ("Tokens", f"up to about {plan['tokens']:,} (estimate)"),
        ("Reference", reference[rl["reference"]]),
        ("Scorers", " and ".join(f"{each:,}" for each in rl["scorer_parameters"]) + f" parameters{where}"),
        *([("Critics", f"{critics} trainable parameters")] if critics else []),
        ("KV cache", f"{byte_size(rl['kv_cache_bytes'])} on each rank, while it generates"),
    ]


def _rehearsal_rows(plan: dict[str, Any]) -> list[tuple[str, str]]:
    rehearsal = plan["rehearsal"]
    at_peak, tokens = rehearsal["at_peak"], max(rehearsal["pass_tokens"])
    peak = f"{byte_size(sum(at_peak.values()))} {'on the GPU of' if plan['gpu_bytes'] else 'of tensors on'}"
    rows = [("Rehearsed", f"{peak} the worst rank, rank {rehearsal['worst_rank']}")]
    rows += [("", f"  {byte_size(at_peak[use]):>8}  {words}") for use, words in USES.items() if at_peak.get(use)]
    if phases := rehearsal.get("by_phase"):
        rows.append(
            ("", "The peaks within a step: " + "; ".join(f"{name} {byte_size(size)}" for name, size in phases.items()))
        )
    rows.append(("", f"Its largest micro-batch has {tokens:,} tokens, {LENGTHS_FROM[rehearsal['lengths_from']]}."))
    if rehearsal["offloaded_bytes"]:
        rows.append(("", f"Each rank offloads {byte_size(rehearsal['offloaded_bytes'])} to host memory."))
    if (launches := rehearsal["launches"]) and plan["gpu_bytes"]:
        counts = f"{launches['operations']:,} operations, {launches['attention']:,} of them attention"
        rows.append(("", f"That update launches {counts}, and waits for the GPU {plural(launches['syncs'], 'time')}."))
    if plan["gpu_bytes"]:
        moved = byte_size(plan["elementwise_bytes_per_token"])
        rows.append(("", f"Apart from products and attention, training reads and writes {moved} for each token."))
    if plan.get("launches_per_token") and plan["gpu_bytes"]:
        rows.append(("", f"A sampled token launches {plan['launches_per_token']:,} operations, without a CUDA graph."))
    if plan["communicated_bytes"]:
        passes = "one micro-batch" if rehearsal["passes"] == 1 else f"{rehearsal['passes']} micro-batches"
        update = "a long update," if plan["time"] and plan["time"]["passes"] < rehearsal["passes"] else "an update"
        rows.append(("Communication", f"a rank sends {byte_size(plan['communicated_bytes'])} in {update} of {passes}"))
        once = "once" if plan["zero_stage"] == 3 else "after the optimizer step"
        per_pass, per_step = byte_size(rehearsal["sent_in_pass"]), byte_size(rehearsal["sent_in_step"])
        rows.append(("", f"  {per_pass} per micro-batch, and {per_step} {once}"))
    return rows
