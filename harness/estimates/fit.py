"""Compares a run's estimated needs with this host's resources, and suggests settings that would make it fit."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from core.architectures.shape import Shape
from core.base.errors import NoResources
from core.recipe.schema import ComputeSection, Recipe
from core.stored.checkpoint import checkpoint_steps, folder_of
from core.stored.run_folder import RunFolder
from harness.estimates.needs import Needs, Workload, estimate, tokens_in_update, tokens_to_cache, whole_bytes
from harness.host.machine import free_disk, host_memory
from harness.launch.gpus import GpuRequirements, candidates, survey
from harness.launch.request import Request
from harness.report.terminal import byte_size, plural

ADVISED_FRACTION = 0.9
"""Suggested settings use at most this fraction of the memory, in case the estimate is low."""
SPENT_HOST_FRACTION = 0.5
"""On the CPU, larger micro-batches get no more than this, as the host's memory is not reserved for the run."""
TOKENS_STEP, CACHE_STEP = 512, 4096
TOKENS_WORTH_RECOMPUTING = {0: 1024, 1: 2048}
"""By the number of GPUs: smaller micro-batches cost more time than recomputing layers does.

On several GPUs each also sends the gradients, so there this is the default size.
"""

MAX_GPUS = 8
"""On one node."""
NODE_COUNTS = (2, 3, 4, 6, 8, 12, 16, 32)


@dataclass(frozen=True)
class Capacity:
    gpu_bytes: int | None
    host_bytes: int
    disk_bytes: int


def capacity_for(request: Request, root: Path, start_step: float = math.inf) -> Capacity:
    """Returns the memory and disk available to the run. With several GPUs, the smallest of those it needs counts."""
    # The estimate includes a resumed run's checkpoints and model, so their space counts as free. Damaged
    # checkpoints (those after start_step) stay on disk, so theirs does not.
    run = RunFolder(root)
    intact = [folder_of(run.checkpoints, step) for step in checkpoint_steps(run.checkpoints) if step <= start_step]
    reusable = sum(path.stat().st_size for folder in (*intact, run.model, run.best_model) for path in folder.glob("*"))
    return Capacity(gpu_memory(request.gpu_requirements), host_memory(), free_disk(root) + reusable)


def gpu_memory(wanted: GpuRequirements) -> int | None:
    sizes = sorted(gpu.memory_bytes or 0 for gpu in candidates(wanted, survey())) if wanted.count else []
    return sizes[-wanted.count :][0] if sizes else None


def resolve_auto(shape: Shape, recipe: Recipe, nodes: int, workload: Workload, room: Capacity) -> Recipe:
    """Resolves the keys of `compute` that depend on the memory. It takes ZeRO-3 only where ZeRO-2 does not fit.

    If neither fits, it takes the one that comes nearer to fitting the GPUs.
    """
    if recipe.compute.zero_stage != "auto":
        return _resolve_sizes(shape, recipe, nodes, workload, room)

    def lacking(settled: Recipe) -> tuple[float, bool]:
        needs = estimate(shape, settled, nodes, workload)
        return max(0, needs.gpu_bytes - (room.gpu_bytes or math.inf)), needs.host_bytes > room.host_bytes

    whole = _resolve_sizes(shape, recipe.changed("compute", zero_stage=2), nodes, workload, room)
    if not any(lacking(whole)) or not _can_shard(recipe, nodes):
        return whole
    return min(
        whole, _resolve_sizes(shape, recipe.changed("compute", zero_stage=3), nodes, workload, room), key=lacking
    )


def _can_shard(recipe: Recipe, nodes: int) -> bool:
    return nodes * recipe.compute.ranks_per_node > 1 and not recipe.lora.quantize


def _resolve_sizes(shape: Shape, recipe: Recipe, nodes: int, workload: Workload, room: Capacity) -> Recipe:
    """Resolves `compute.recompute_layers` to the fewest layers that fit with a margin, or else to all layers.

    It then resolves `compute.micro_batch_tokens`, to the most that fit with those, up to all of a rank's update.
    In RL, sampling then gets what fits while nothing is trained.
    """
    compute = recipe.compute
    if compute.cache_tokens == "auto":
        recipe = recipe.changed("compute", cache_tokens=CACHE_STEP)

    def fits(settled: Recipe, host_fraction: float) -> bool:
        needs = estimate(shape, settled, nodes, workload)
        if compute.gpus:
            return room.gpu_bytes is None or needs.gpu_bytes <= ADVISED_FRACTION * room.gpu_bytes
        return needs.host_bytes <= host_fraction * room.host_bytes

    sizes, wanted = [compute.max_tokens], compute.max_tokens
    if compute.micro_batch_tokens == "auto":
        ranks = nodes * compute.ranks_per_node
        sizes = list(range(TOKENS_STEP, max(1, tokens_in_update(recipe, ranks, workload)) + TOKENS_STEP, TOKENS_STEP))
        wanted = min(sizes[-1], TOKENS_WORTH_RECOMPUTING.get(ranks if compute.gpus else 0, wanted))
    recipe = recipe.changed("compute", micro_batch_tokens=wanted)
    if compute.recompute_layers == "auto":
        for count in range(shape.layers + 1):
            recipe = recipe.changed("compute", recompute_layers=count)
            if fits(recipe, ADVISED_FRACTION):
                break

    def is_too_large(tokens: int) -> bool:
        fraction = SPENT_HOST_FRACTION if tokens > wanted else ADVISED_FRACTION
        return not fits(recipe.changed("compute", micro_batch_tokens=tokens), fraction)

    recipe = recipe.changed("compute", micro_batch_tokens=sizes[bisect_left(sizes, True, 1, key=is_too_large) - 1])
    if not workload.rl:
        return recipe

    # Whatever stays under the peak of training is free, even if that leaves no margin.
    needs = estimate(shape, recipe, nodes, workload)

    def fits_sampling(**keys: Any) -> bool:
        changed = recipe.changed("compute", **keys)
        return fits(changed, SPENT_HOST_FRACTION) or estimate(shape, changed, nodes, workload) == needs

    if compute.merge_lora == "auto":
        merges = bool(recipe.lora.rank) and not recipe.lora.quantize
        merges = merges and fits_sampling(merge_lora=True, cache_tokens=compute.max_cache_tokens)
        recipe = recipe.changed("compute", merge_lora=merges)
    if compute.cache_tokens == "auto":
        wanted = tokens_to_cache(recipe, nodes * compute.ranks_per_node, workload)
        recipe = recipe.changed(
            "compute", cache_tokens=largest_cache(wanted, lambda size: fits_sampling(cache_tokens=size))
        )
    return recipe


def largest_cache(wanted: int, fits: Callable[[int], bool]) -> int:
    sizes = range(CACHE_STEP, max(1, wanted) + CACHE_STEP, CACHE_STEP)
    return sizes[bisect_left(sizes, True, 1, key=lambda size: not fits(size)) - 1]


def shortfalls(shape: Shape, recipe: Recipe, nodes: int, workload: Workload, room: Capacity) -> list[NoResources]:
    settled = resolve_auto(shape, recipe, nodes, workload, room)
    needs, found = estimate(shape, settled, nodes, workload), []
    if room.gpu_bytes and needs.gpu_bytes > room.gpu_bytes:
        count = plural(nodes * recipe.compute.ranks_per_node, "GPU")
        ways_to = partial(ways_to_fit, shape, recipe, nodes, workload, room)
        ways = ways_to(_fits_both) or ways_to(_fits_gpu) or ways_to(partial(_fits_gpu, fraction=1))
        problem = (
            f"on {count}, each needs about {byte_size(needs.gpu_bytes)}: {byte_size(room.gpu_bytes)} is too small."
        )
        if workload.longest_row > settled.compute.max_tokens:
            place = f" ({workload.longest_place})" if workload.longest_place else ""
            problem += f" The longest row{place} has {workload.longest_row:,} tokens, and needs its own micro-batch."
        policy = whole_bytes(shape, recipe) * (not shape.quantized)
        fits_but_for_it = settled.compute.is_sharded and needs.gpu_bytes - policy <= room.gpu_bytes
        if workload.rl and (fits_but_for_it or policy > room.gpu_bytes):
            problem += f" Even under ZeRO-3, sampling gathers the whole policy on each GPU: {byte_size(policy)}."
        elif settled.compute.is_sharded and not shape.by_layer:
            problem += " ZeRO-3 gathers a model of this type whole for each pass."
        is_too_large = bool(workload.rl) and policy > room.gpu_bytes
        found.append(
            NoResources(
                problem, _advice(ways, recipe, workload, "larger GPUs", not is_too_large), cause="gpu_too_small"
            )
        )
    if needs.host_bytes > room.host_bytes:
        found.append(
            NoResources(
                f"the host needs about {byte_size(needs.host_bytes)} of memory, and has {byte_size(room.host_bytes)}.",
                _advice(
                    ways_to_fit(shape, recipe, nodes, workload, room, _fits_both),
                    recipe,
                    workload,
                    "a larger host",
                    recipe.compute.offload or not recipe.compute.gpus,
                ),
                cause="host_too_small",
            )
        )
    if needs.disk_bytes > room.disk_bytes:
        found.append(
            NoResources(
                f"the run needs {byte_size(needs.disk_bytes)} of disk, and {byte_size(room.disk_bytes)} is free.",
                f"Put it elsewhere with --out, or lower checkpoint.keep (each is {byte_size(needs.checkpoint_bytes)})."
                if needs.disk_bytes - (recipe.checkpoint.keep - 1) * needs.checkpoint_bytes <= room.disk_bytes
                and recipe.checkpoint.keep > 1
                else "Put it elsewhere with --out.",
                cause="disk_too_small",
            )
        )
    return found


def _fits_gpu(needs: Needs, room: Capacity, fraction: float = ADVISED_FRACTION) -> bool:
    return needs.gpu_bytes <= fraction * (room.gpu_bytes or math.inf)


def _fits_both(needs: Needs, room: Capacity) -> bool:
    return _fits_gpu(needs, room) and needs.host_bytes <= ADVISED_FRACTION * room.host_bytes


def _advice(ways: list[str], recipe: Recipe, workload: Workload, hardware: str, has_state: bool) -> str:
    """With no way, it names keys that change the models, if what lacks room `has_state` that they would shrink."""
    if ways:
        return f"It would fit with: {'; or '.join(ways)}."
    rl, trains_all = workload.rl, has_state and not recipe.lora.rank
    has_full_critics = trains_all and rl and rl.critics and not recipe.rl.critic_rank
    keys = " or ".join(["lora.rank"] * trains_all + ["rl.critic_rank"] * bool(has_full_critics))
    advice = f"No change to compute.* is enough. Use {hardware}, or a smaller model."
    return f"{advice} With {keys} it needs less, and `plan` says if that is enough." if keys else advice


Change = dict[str, Any]
"""Keys of `compute` with their new values, and perhaps `nodes`."""


def _levers(shape: Shape, recipe: Recipe, nodes: int, workload: Workload) -> Iterator[list[Change]]:
    """Yields the changes that each setting has left, from the smallest."""
    compute = recipe.compute
    layers = range(0) if compute.recompute_layers == "auto" else range(compute.recomputed + 1, shape.layers + 1)
    if compute.gpus:
        yield [{"gpus": count} for count in range(compute.ranks_per_node + 1, MAX_GPUS + 1)]
        yield _more_nodes(nodes) if nodes > 1 or compute.ranks_per_node >= MAX_GPUS else []
    else:
        yield [{"cpu_ranks": count} for count in range(compute.cpu_ranks - 1, 0, -1)]
    if compute.zero_stage == 2 and _can_shard(recipe, nodes):
        yield [{"zero_stage": 3}]
    if compute.micro_batch_tokens != "auto":
        yield [{"micro_batch_tokens": tokens} for tokens in range((compute.max_tokens - 1) // 512 * 512, 0, -512)]
    yield [{"recompute_layers": count} for count in layers]
    if compute.group_elements != "auto":
        yield [{"group_elements": "auto"}]
    if workload.rl:
        cached = CACHE_STEP if compute.cache_tokens == "auto" else compute.cache_tokens
        yield [{"cache_tokens": cached >> halvings} for halvings in range(1, 5) if cached >> halvings]
        yield [{"merge_lora": False}] if compute.merge_lora is True else []
    if workload.rl and compute.gpus and not compute.is_sharded:
        yield [{"frozen_on_host": not compute.frozen_on_host}]
    if compute.gpus and not compute.offload:
        yield [{"offload": True}, *({"offload": True, "recompute_layers": count} for count in layers)]
    elif compute.gpus:
        yield [{"offload": False}]


def _more_nodes(nodes: int) -> list[Change]:
    return [{"nodes": count} for count in NODE_COUNTS if count > nodes]


def _combinations(recipe: Recipe, nodes: int) -> Iterator[list[Change]]:
    """Yields what to try when no one setting is enough: sharding over more GPUs, with offloading or on more nodes."""
    compute = recipe.compute
    if not compute.gpus:
        return
    shared: Change = {"zero_stage": 3} if compute.zero_stage == 2 and not recipe.lora.quantize else {}
    shared |= {} if compute.recompute_layers == "auto" else {"recompute_layers": "auto"}
    counts = [{"gpus": count} for count in range(compute.ranks_per_node + 1, MAX_GPUS + 1)]
    yield [shared | each for each in ({}, *counts)]
    shared |= counts[-1] if counts else {}
    yield [] if compute.offload else [shared | {"offload": True}]
    yield [shared | each for each in _more_nodes(nodes)]


def ways_to_fit(
    shape: Shape,
    recipe: Recipe,
    nodes: int,
    workload: Workload,
    room: Capacity,
    fits: Callable[[Needs, Capacity], bool],
) -> list[str]:
    """Returns, for each setting, the smallest change that makes the run fit. With none, it combines some."""

    def needs_with(change: Change, rows: Workload = workload) -> Needs:
        keys, count = {key: value for key, value in change.items() if key != "nodes"}, change.get("nodes", nodes)
        return estimate(shape, resolve_auto(shape, recipe.changed("compute", **keys), count, rows, room), count, rows)

    def smallest_of(levers: Iterator[list[Change]]) -> list[str]:
        found = (next((each for each in changes if fits(needs_with(each), room)), None) for changes in levers)
        return [_in_words(change, needs_with(change)) for change in found if change]

    ways = smallest_of(_levers(shape, recipe, nodes, workload)) or smallest_of(_combinations(recipe, nodes))
    for tokens in range(workload.longest_row // 512 * 512, recipe.compute.max_tokens - 1, -512):
        if fits(needs_with({}, replace(workload, longest_row=tokens)), room):
            return [
                *ways,
                f"no row over {tokens:,} tokens, its prompt and all its responses together (see data.max_length)",
            ]
    return ways


def _in_words(change: Change, needs: Needs) -> str:
    words = " ".join(
        f"--{key.replace('_', '-')} {value}"
        if key in ("gpus", "cpu_ranks", "nodes")
        else f"compute.{key}={str(value).lower()}"
        for key, value in change.items()
    )
    uses_host = change.get("offload") or change.get("frozen_on_host")
    return f"{words} ({byte_size(needs.host_bytes)} of host memory)" if uses_host else words


def refuse_what_cannot_fit(
    request: Request, shape: Shape, workload: Workload, root: Path, start_step: float = math.inf
) -> tuple[ComputeSection, int]:
    """Returns the settings with no `auto` left, and the memory needed per GPU. Raises if the run cannot fit."""
    recipe, nodes = request.recipe, request.cluster.nodes
    room = capacity_for(request, root, start_step)
    settled = resolve_auto(shape, recipe, nodes, workload, room)
    if request.ignore_estimates:
        return settled.compute, 0
    if found := shortfalls(shape, recipe, nodes, workload, room):
        # Before the data is read only a lower bound is known, but the advice must hold for full micro-batches.
        if workload == Workload.smallest():
            tokens = recipe.compute.max_tokens
            found = shortfalls(shape, recipe, nodes, Workload(tokens, tokens), room)
        raise NoResources(
            "\n".join(f"{each.problem}\n{each.hint}" for each in found),
            "These are estimates: `scorewright plan` shows them, and --ignore-estimates starts the run anyway.",
            cause=found[0].cause,
        )
    return settled.compute, estimate(shape, settled, nodes, workload).gpu_bytes
