"""Estimates of memory and disk. docs/shared-hosts.md gives the method."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from core.architectures.shape import Shape
from core.protocol.checkpoint import BYTES_PER_PARAMETER
from core.protocol.preparation import Preparation
from core.recipe.schema import MAX_LOGITS, Recipe
from harness.estimates.partitions import partition

CUDA_AND_NCCL_BYTES = 1.5e9
LAST_LAYER_SAVING = {True: 0.7, False: 0.4}
"""A scorer's last layer keeps only its first norm, keys and values. With no gate, they come fused with the queries."""
NF4_BYTES = 0.5 + 4 / 64
"""Four bits, and an fp32 scale for each block of 64."""
USUAL_REPEATED = 0.75
HEAP_WASTE = 1.35
"""glibc cannot reuse all that tensors of changing sizes leave free."""
PROCESS_BYTES = {"cpu": 0.7e9, "cuda": 3e9}


@dataclass(frozen=True)
class Workload:
    """In packed tokens."""

    longest_row: int
    mean_row: float
    repeated: float = USUAL_REPEATED
    """For each packed token, how many of a prefix are attended to again by a later response."""
    longest_place: str = ""
    longest_held_out: int = 0

    @classmethod
    def smallest(cls) -> "Workload":
        return cls(0, 0)

    @classmethod
    def of_counts(cls, counts: Mapping[str, Any]) -> "Workload":
        """From a split's counts, as a receipt has them."""
        tokens = counts["tokens_computed"]
        return cls(counts["longest_row"], tokens / counts["used"], counts["tokens_in_full_sequences"] / tokens - 1)

    @classmethod
    def of_preparation(cls, preparation: Preparation) -> "Workload":
        train, held_out = preparation.splits["train"], preparation.splits["eval"]
        workload = cls.of_counts(train.counts.model_dump())
        return replace(workload, longest_place=train.longest_place, longest_held_out=held_out.counts.longest_row)


@dataclass(frozen=True)
class Needs:
    gpu_bytes: int
    """On each GPU; 0 on the CPU."""
    host_bytes: int
    """On each node."""
    checkpoint_bytes: int
    checkpoints_on_disk: int
    export_bytes: int
    disk_bytes: int


def weight_size(recipe: Recipe) -> int:
    return 2 if recipe.train.precision == "bf16" else 4


def activation_bytes_per_token(shape: Shape, recipe: Recipe, repeated: float = USUAL_REPEATED) -> float:
    """What the forward pass keeps for the backward pass."""
    size = weight_size(recipe)
    norms = (4 if shape.is_gated else 3) * size  # each norm's input and output
    keys = shape.width if recipe.compute.gpus else shape.key_width  # on CUDA each query head gets a copy
    attention = (3 * shape.width + 2 * (1 + repeated) * keys) * size  # query, the output twice, keys and values
    attention += 0 if shape.is_gated else 2 * shape.width * size  # GPT-NeoX's value keeps the whole fused projection
    layer = shape.width * norms + attention + shape.mlp_width * size * (3 if shape.is_gated else 2)
    if recipe.lora.rank and recipe.lora.dropout:  # each adapter keeps a mask, and an input of its own
        layer += (6 * shape.width + shape.mlp_width) * (size + 1)
    whole = shape.layers - (0 if shape.vocabulary else LAST_LAYER_SAVING[shape.is_gated])
    recomputed = min(recipe.compute.recomputed, shape.layers)
    # The first layers are recomputed, one at a time, once the backward pass has freed the others.
    return layer * max(whole - recomputed, recomputed > 0) + recomputed * shape.width * size


def largest_pass(recipe: Recipe, ranks: int, workload: Workload) -> tuple[int, int]:
    """Its tokens, and 2 if an update can take more than one pass, else 1."""
    rows = math.ceil(recipe.train.batch_rows / ranks)
    # A host can swap, so it is given the longest row among usual ones, and not the worst case.
    others = workload.longest_row if recipe.compute.gpus else workload.mean_row
    in_update = workload.longest_row + round((rows - 1) * others)
    tokens = max(workload.longest_row, min(recipe.compute.micro_batch_tokens, in_update))
    return tokens, 2 if in_update > tokens else 1


def _pass_bytes(shape: Shape, recipe: Recipe, tokens: int, workload: Workload) -> float:
    """What a pass holds beside the weights' gradients."""
    size = weight_size(recipe)
    logits = 12 * min(MAX_LOGITS, tokens * shape.vocabulary)  # in fp32: they, their softmax, and a gradient
    in_flight = 3 * (shape.mlp_width + shape.width) * size  # what one layer works on, for each token
    training = tokens * (activation_bytes_per_token(shape, recipe, workload.repeated) + in_flight)
    return logits + max(training, 2 * workload.longest_held_out * in_flight)


def estimate(shape: Shape, recipe: Recipe, nodes: int, workload: Workload) -> Needs:
    compute, size = recipe.compute, weight_size(recipe)
    ranks = nodes * compute.ranks_per_node
    partitions = partition(shape, compute.group_size(ranks), ranks)
    share, largest = sum(partitions.sizes), max(shape.matrices)
    weights = size * (shape.trainable + shape.frozen)
    tokens, passes = largest_pass(recipe, ranks, workload)
    # A bucket is copied to be reduced, and so is a gradient that is larger than a bucket.
    buckets = size * 2 * max(min(compute.bucket_elements, shape.trainable), largest)
    # The update's fp32 copy of one partition is made once the activations are gone.
    passing = max(_pass_bytes(shape, recipe, tokens, workload), (4 + size) * max(partitions.sizes))
    on_device = weights - (size - NF4_BYTES) * shape.quantized + buckets + passing * (1 if compute.gpus else HEAP_WASTE)
    in_host = PROCESS_BYTES["cuda" if compute.gpus else "cpu"]
    if compute.offload:
        # The fp32 weights are pinned, and torch rounds each pinned block up to a power of two.
        rounding = sum((1 << (each - 1).bit_length()) - each for each in partitions.sizes) if compute.gpus else 0
        in_host += (BYTES_PER_PARAMETER + 4) * share + 4 * rounding + 2 * size * largest
        on_device += size * largest  # DeepSpeed's staging buffer
    else:  # a later pass holds the sum so far beside its own gradients
        on_device += BYTES_PER_PARAMETER * share + passes * size * max(partitions.gradients)
    in_host += 3 * min(recipe.checkpoint.shard_bytes, BYTES_PER_PARAMETER * share) if compute.gpus else on_device
    checkpoint = BYTES_PER_PARAMETER * shape.trainable
    on_disk = recipe.checkpoint.keep + 1 if recipe.checkpoint.keep else 0  # the new one is whole before the oldest goes
    exports = 3 if recipe.checkpoint.keep_best else 1
    return Needs(
        gpu_bytes=int(on_device + CUDA_AND_NCCL_BYTES) if compute.gpus else 0,
        # The export is a copy in host memory. To be quantized, the weights first pass through it on every rank.
        host_bytes=int(compute.ranks_per_node * in_host + weights * (compute.ranks_per_node if shape.quantized else 1)),
        checkpoint_bytes=checkpoint,
        checkpoints_on_disk=on_disk,
        export_bytes=weights,
        disk_bytes=on_disk * checkpoint + exports * weights,
    )
