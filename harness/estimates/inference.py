"""Settles what depends on the memory for a command that scores or generates."""

import math
from collections.abc import Sequence

from core.architectures.shape import Shape
from core.base.errors import BadInput, NoResources
from core.protocol.scores import prompts_at_once
from core.recipe.schema import Recipe
from harness.estimates.fit import ADVISED_FRACTION, MAX_GPUS, SPENT_HOST_FRACTION, gpu_memory, largest_cache
from harness.estimates.needs import CUDA_AND_NCCL_BYTES, gathered_bytes, inference_bytes, kv_bytes_per_token
from harness.host.machine import host_memory
from harness.launch.gpus import GpuRequirements
from harness.report.terminal import byte_size, plural

Models = Sequence[tuple[Shape, float]]
"""Each with the bytes of its weights."""


def resolve_stage(
    recipe: Recipe, models: Models, gpus: GpuRequirements, *, at_once: bool, is_quantized: bool, cached: int = 0
) -> Recipe:
    """Resolves `compute.zero_stage`, and refuses what does not fit. `cached` is the tokens of a KV cache.

    Unless the models are loaded `at_once`, one follows another.
    """
    compute, room = recipe.compute, (gpu_memory(gpus) or math.inf) - CUDA_AND_NCCL_BYTES
    if compute.is_sharded and is_quantized:
        raise BadInput(
            "compute.zero_stage=3 cannot shard the weights of --bits.",
            "Leave out one of them.",
            cause="cannot_shard_quantized",
        )

    def needs(stage: int, ranks: int = compute.ranks_per_node) -> float:
        return bytes_on_each(recipe.changed("compute", zero_stage=stage, gpus=ranks), models, at_once, cached)

    in_pass = max(inference_bytes(shape, recipe, compute.max_tokens) for shape, _ in models)
    helps = not is_quantized and needs(2) + in_pass > room and needs(3) < needs(2)
    stage = (3 if helps else 2) if compute.zero_stage == "auto" else compute.zero_stage
    if needs(stage) <= room:
        return recipe.changed("compute", zero_stage=stage)
    counts = () if is_quantized else range(compute.ranks_per_node, MAX_GPUS + 1)
    count = next((each for each in counts if needs(3, each) + in_pass <= ADVISED_FRACTION * room), None)
    way = [f"--gpus {count}"] * (count != compute.ranks_per_node) + ["compute.zero_stage=3"] * (compute.zero_stage == 2)
    raise NoResources(
        f"on {plural(compute.ranks_per_node, 'GPU')}, each needs about "
        f"{byte_size(needs(stage) + CUDA_AND_NCCL_BYTES)}: {byte_size(room + CUDA_AND_NCCL_BYTES)} is too small.",
        f"It would fit with: {' '.join(way)}." if count and way else "Use larger GPUs, or a smaller model.",
        cause="gpu_too_small",
    )


def bytes_on_each(recipe: Recipe, models: Models, at_once: bool, cached: int = 0) -> float:
    """Returns the bytes of a rank's weights, and of its KV cache of this many tokens."""
    compute = recipe.compute
    held = [weights / (compute.ranks_per_node if compute.is_sharded else 1) for _, weights in models]
    running = [
        compute.is_sharded * gathered_bytes(shape, recipe) + cached * kv_bytes_per_token(shape, recipe)
        for shape, _ in models
    ]
    return sum(held) + max(running) if at_once else max(map(math.fsum, zip(held, running, strict=True)))


def cache_for_generating(recipe: Recipe, policies: Models, rows: int, gpus: GpuRequirements) -> int:
    """Resolves `compute.cache_tokens`.

    The result depends on the size of the memory, and not on what is in use, so the command repeats its responses.
    """
    compute, settings = recipe.compute, recipe.generation
    responses = settings.responses or 1
    prompts = min(math.ceil(rows / compute.ranks_per_node), prompts_at_once(responses))
    if compute.gpus:
        room = ADVISED_FRACTION * (gpu_memory(gpus) or 0) - CUDA_AND_NCCL_BYTES
    else:
        room = SPENT_HOST_FRACTION * host_memory() / compute.ranks_per_node

    def fits(size: int) -> bool:
        return all(
            bytes_on_each(recipe, [each], False, size) + inference_bytes(each[0], recipe, compute.max_tokens) <= room
            for each in policies
        )

    return largest_cache(prompts * (recipe.data.max_length + responses * settings.max_new_tokens), fits)
