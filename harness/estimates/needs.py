"""Estimates of memory and disk.

Reference: commands > plan > Estimates of memory and disk

- Parameters are exact, from the config.
- Tokens are 4 bytes of text each, or the typical lengths in the data's pin. An image counts as one tile, or for Qwen-VL
  by its area, or for LLaVA-NeXT as its largest grid. `train` counts real tokens before it reserves a GPU.
- GPU memory is the weights, one rank's shard of the optimizer state (12 bytes per parameter), buckets, the activations
  of the largest micro-batch, and 1.5 GB for CUDA and NCCL. A rank keeps its shard of the gradients. With
  `compute.reduction=all_reduce` it keeps the full gradient of every parameter that overlaps its partitions, and two
  copies from the second micro-batch on.
- Under ZeRO-3 a rank has a shard of the weights and of the gradients too. The model that runs adds two whole layers,
  and all that is outside its layers, such as the LM head. An encoder, or a model that cannot share a prefix or that
  loops over its layers, is whole while it runs. In RL the policy is whole while it samples and its responses are
  scored.
- On `transformers-5`, the activations per token are measured on the model's own code, with a row of 304 tokens. That is
  too low for long rows in an unshared model with no fused attention, which the rehearsal shows.
- Host memory, on a CPU, is the same sum for each rank, with 35% added to the activations for the allocator, and 0.4 GB
  more in bf16. With offloading it is 16 bytes per parameter, with each block of pinned memory rounded up to a power of
  two. As ZeRO-3 starts, DeepSpeed copies each rank's shard of the trained weights through host memory.
- Disk is the kept checkpoints, one more being written, and the export. Downloads and the cache are not counted.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import accumulate
from typing import Any

from core.architectures.shape import Shape
from core.protocol.findings import Preparation
from core.recipe.schema import MAX_LOGITS, Recipe
from core.rows.balancing import HELD_OUT_CHUNK, fill_in_order, split_responses
from core.stored.checkpoint import BYTES_PER_PARAMETER

CUDA_AND_NCCL_BYTES = 1.5e9
LAST_LAYER_SAVING = {True: 0.7, False: 0.4}
"""The fraction of its last layer's activations that a scorer does not keep, by whether the MLP is gated.

That layer keeps only its first norm, keys and values. In an ungated model they are fused with the queries.
"""
NF4_BYTES = 0.5 + 4 / 64
"""Four bits, and an fp32 scale for each block of 64."""
USUAL_REPEATED = 0.75
HEAP_FRAGMENTATION = 1.35
"""The fragmentation factor on the CPU: glibc cannot reuse all the memory freed by tensors of varying sizes."""
PROCESS_BYTES = {"cpu": 0.7e9, "cuda": 3e9}
BF16_ON_CPU_BYTES = 0.4e9
"""The most by which a rank in the benchmarks exceeds the rest of the estimate."""


@dataclass(frozen=True)
class Partitions:
    """How ZeRO-2 partitions the trainable parameters across the ranks, in elements rather than bytes."""

    sizes: tuple[int, ...]
    """For each parameter group, the size of one rank's partition."""
    gradients: tuple[int, ...]
    """For each rank, the gradients it keeps: all of every parameter that overlaps one of its partitions."""


@lru_cache
def partition(shape: Shape, group_elements: int, ranks: int) -> Partitions:
    vectors = shape.trainable - sum(shape.matrices)  # small enough to count in full on every rank
    sizes, gradients = [vectors] if vectors else [], [vectors] * ranks
    for members in fill_in_order(shape.matrices, group_elements):
        group = [shape.matrices[index] for index in members]
        size = 2 * math.ceil(sum(group) / (2 * ranks))  # ZeRO aligns each partition to two elements
        sizes.append(size)
        for elements, end in zip(group, accumulate(group), strict=True):
            for rank in range((end - elements) // size, (end - 1) // size + 1):
                gradients[rank] += elements
    return Partitions(tuple(sizes), tuple(gradients))


@dataclass(frozen=True)
class Companions:
    """What an RL run holds beside its policy and the reference."""

    scorers: tuple[Shape, ...]
    critics: tuple[Shape, ...]
    longest_sft_row: int = 0
    gold: tuple[Shape, ...] = ()
    """Those of the scorers that run only in evaluations."""


@dataclass(frozen=True)
class Workload:
    """The row lengths that memory use depends on, in packed tokens. In RL the rows are the prompts."""

    longest_row: int
    mean_row: float
    repeated: float = USUAL_REPEATED
    """The number of prefix tokens that later responses attend to again, per packed token."""
    longest_place: str = ""
    longest_held_out: int = 0
    rl: Companions | None = None

    @classmethod
    def smallest(cls, rl: Companions | None = None) -> "Workload":
        return cls(0, 0, rl=rl)

    @classmethod
    def of_counts(cls, counts: Mapping[str, Any]) -> "Workload":
        """Builds a workload from a split's counts, as a receipt records them."""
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
    """Returns the activation bytes per token that the forward pass saves for the backward pass."""
    size = weight_size(recipe)
    norms = (4 if shape.is_gated else 3) * size  # each norm's input and output
    if (kernel := recipe.attention_kernel) == "plain":
        keys = shape.width if recipe.compute.gpus else shape.key_width  # on CUDA each query head gets a copy
        attention = (3 * shape.width + 2 * (1 + repeated) * keys) * size  # query, the output twice, keys and values
    else:
        attention = (2 * shape.width + 2 * (1 + repeated * (kernel == "varlen")) * shape.key_width) * size
    attention += 0 if shape.is_gated else 2 * shape.width * size  # GPT-NeoX's value keeps the whole fused projection
    layer = shape.width * norms + attention + shape.mlp_width * size * (3 if shape.is_gated else 2)
    if recipe.lora.rank and recipe.lora.dropout:  # each adapter saves a dropout mask and its own copy of the input
        layer += (6 * shape.width + shape.mlp_width) * (size + 1)
    stored_layers = shape.layers - (0 if shape.vocabulary else LAST_LAYER_SAVING[shape.is_gated])
    if shape.saved_per_token:
        layer, stored_layers = shape.saved_per_token, shape.layers
    recomputed = min(recipe.compute.recomputed, shape.layers)
    # The first layers are recomputed, one at a time, once the backward pass has freed the others.
    return layer * max(stored_layers - recomputed, recomputed > 0) + recomputed * shape.width * size


def tokens_in_update(recipe: Recipe, ranks: int, workload: Workload) -> int:
    """Returns the most tokens that a rank trains on in one update."""
    if workload.rl:
        responses = (recipe.generation.responses or 1) * recipe.generation.max_new_tokens
        return prompts_per_rank(recipe, ranks) * (workload.longest_row + responses)
    # A host can swap, so the CPU estimate assumes one longest row among average ones, not the worst case.
    others = workload.longest_row if recipe.compute.gpus else workload.mean_row
    return workload.longest_row + round((math.ceil(recipe.train.batch_rows / ranks) - 1) * others)


def largest_micro_batch(recipe: Recipe, ranks: int, workload: Workload) -> tuple[int, int]:
    """Returns the tokens in the largest micro-batch, and 2 if an update can need several micro-batches, else 1."""
    in_update = tokens_in_update(recipe, ranks, workload)
    tokens = max(workload.longest_row, min(recipe.compute.max_tokens, in_update))
    return tokens, 2 if in_update > tokens else 1


def _pass_bytes(shape: Shape, recipe: Recipe, tokens: int, workload: Workload) -> float:
    """Returns the peak bytes of one micro-batch's activations and logits, excluding the gradients that ZeRO holds."""
    size = weight_size(recipe)
    logits = 12 * min(MAX_LOGITS, tokens * shape.vocabulary)  # the logits, their softmax and a gradient, all in fp32
    in_flight = 3 * (shape.mlp_width + shape.width) * size  # one layer's temporaries, per token
    training = tokens * (activation_bytes_per_token(shape, recipe, workload.repeated) + in_flight)
    # Unshared, the model runs several times in a pass, and autograd holds each whole gradient until the last is done.
    training += 0 if shape.shares_prefix else size * shape.trainable
    return logits + max(training, 2 * workload.longest_held_out * in_flight)


@dataclass(frozen=True)
class Resident:
    """The bytes that one model needs on each rank."""

    weights: float
    state: float = 0
    """Its optimizer's, on the device."""
    working: float = 0
    """What it needs only while it runs: activations, gradients and buckets."""
    parked: float = 0
    """The part of `weights` that waits in host memory until it runs."""
    on_host: float = 0
    in_passing: float = 0
    """What it needs in host memory only while it is loaded."""
    shard: int = 0
    """The trained parameters whose state the rank holds."""


def _trained(shape: Shape, recipe: Recipe, ranks: int, workload: Workload, may_park: bool = False) -> Resident:
    if recipe.compute.is_sharded:
        return _trained_in_shards(shape, recipe, ranks, workload)
    compute, size = recipe.compute, weight_size(recipe)
    partitions = partition(shape, compute.group_size(ranks), ranks)
    shard, largest = sum(partitions.sizes), max(shape.matrices)
    tokens, passes = largest_micro_batch(recipe, ranks, workload)
    # A bucket is copied to be reduced, and so is a gradient that is larger than a bucket.
    buckets = size * 2 * max(min(compute.bucket_elements, shape.trainable), largest)
    if shape.vocabulary and compute.reduction == "scatter":
        # The LM head's gradient is summed over the chunks of logits: the sum so far, a chunk's, and the new sum.
        buckets = max(buckets, 3 * size * largest)
    # The update's fp32 copy of one partition is made once the activations are gone.
    transient = max(_pass_bytes(shape, recipe, tokens, workload), (4 + size) * max(partitions.sizes))
    working, on_host = buckets + transient * (1 if compute.gpus else HEAP_FRAGMENTATION), 0
    if compute.offload:
        # The fp32 weights are pinned, and torch rounds each pinned block up to a power of two.
        rounding = sum((1 << (each - 1).bit_length()) - each for each in partitions.sizes) if compute.gpus else 0
        on_host = (BYTES_PER_PARAMETER + 4) * shard + 4 * rounding + 2 * size * largest
        state = size * largest  # DeepSpeed's staging buffer
    else:
        state = BYTES_PER_PARAMETER * shard
        # Under ZeRO's own reduction, a later micro-batch holds the accumulated gradients as well as its own.
        working += size * (shard if compute.reduction == "scatter" else passes * max(partitions.gradients))
    weights = size * (shape.trainable + shape.frozen) - (size - NF4_BYTES) * shape.quantized
    parked = size * (shape.frozen - shape.quantized) if may_park and parks(recipe) else 0
    return Resident(weights, state, working, parked, on_host, shard=shard)


def gathered_bytes(shape: Shape, recipe: Recipe, with_embedding: bool = True) -> int:
    """Returns the whole weights of a pass under ZeRO-3: the outer ones, the layer that runs, and the next.

    The embedding is gathered only while there are no activations. On a CPU, gloo gathers into a buffer of its own.
    """
    sizes = shape.by_layer if with_embedding else shape.by_layer[-shape.layers :]
    return weight_size(recipe) * (shape.outer + sum(sorted(sizes)[-2:]) * (1 if recipe.compute.gpus else 2))


def _read_at_once(shape: Shape) -> int:
    """Returns the parameters in host memory as a model is sharded: those outside its layers, as read and as cast."""
    return 2 * (shape.parameters - shape.in_layers)


def _trained_in_shards(shape: Shape, recipe: Recipe, ranks: int, workload: Workload) -> Resident:
    compute, size = recipe.compute, weight_size(recipe)
    shard, largest = math.ceil(shape.trainable / ranks), max(shape.matrices)
    tokens, _ = largest_micro_batch(recipe, ranks, workload)
    # Gradients wait until they fill a bucket, which is copied to be reduced. One that is larger goes alone.
    bucket = min(compute.bucket_elements, shape.trainable)
    in_layers = 2 * bucket + 2 * min(largest, shape.width * shape.mlp_width)
    in_pass = _pass_bytes(shape, recipe, tokens, workload) * (1 if compute.gpus else HEAP_FRAGMENTATION)
    in_pass += size * max(in_layers, 3 * largest * bool(shape.vocabulary))  # the LM head's, as under ZeRO-2
    # The embedding's gradient comes when the activations are gone.
    at_end = gathered_bytes(shape, recipe) + size * (2 * bucket + 2 * largest)
    working = max(gathered_bytes(shape, recipe, with_embedding=False) + in_pass, at_end)
    # The update copies one group's gradients to fp32, and takes each parameter's norm in fp64.
    group = max(partition(shape, compute.group_size(ranks), ranks).sizes)
    working = max(working, (4 + size) * group * (not compute.offload), 8 * largest / ranks)
    state = (BYTES_PER_PARAMETER + size) * shard
    on_host = state + 4 * (shard + 2 * largest / ranks) if compute.offload else 0
    in_passing = size * max(shard, _read_at_once(shape))
    weights = size * shape.parameters / ranks
    return Resident(weights, 0 if compute.offload else state, working, 0, on_host, in_passing, shard)


def _frozen(shape: Shape, recipe: Recipe, ranks: int, tokens: int, bits: int | None = None) -> Resident:
    """`shape.quantized` counts the parameters that would be quantized, if `bits` is given."""
    size, quantized = weight_size(recipe), shape.quantized if bits else 0
    plain = size * (shape.trainable + shape.frozen - quantized)
    if recipe.compute.is_sharded and not bits:
        working = gathered_bytes(shape, recipe) + inference_bytes(shape, recipe, tokens)
        return Resident(plain / ranks, working=working, in_passing=size * _read_at_once(shape))
    weights = plain + quantized * (NF4_BYTES if bits == 4 else 1)
    return Resident(weights, working=inference_bytes(shape, recipe, tokens), parked=plain if parks(recipe) else 0)


def whole_bytes(shape: Shape, recipe: Recipe) -> int:
    return weight_size(recipe) * shape.parameters


def parks(recipe: Recipe) -> bool:
    return recipe.compute.parks and bool(recipe.compute.gpus)


def inference_bytes(shape: Shape, recipe: Recipe, tokens: int) -> float:
    logits = 12 * min(MAX_LOGITS, tokens * shape.vocabulary)
    return logits + 2 * tokens * 3 * (shape.mlp_width + shape.width) * weight_size(recipe)


def kv_bytes_per_token(shape: Shape, recipe: Recipe) -> int:
    return 2 * shape.layers * shape.key_width * weight_size(recipe)


def tokens_to_cache(recipe: Recipe, ranks: int, prompts: Workload) -> int:
    """Returns the size of a KV cache that seats all of a rank's responses at once, at their full length."""
    settings, rows = recipe.generation, prompts_per_rank(recipe, ranks) * recipe.rl.minibatches
    group = prompts.longest_row + (settings.responses or 1) * settings.max_new_tokens
    held_out = HELD_OUT_CHUNK * (prompts.longest_held_out + settings.max_new_tokens) * bool(prompts.longest_held_out)
    return max(rows * group, held_out)


def kv_cache_bytes(shape: Shape, recipe: Recipe, ranks: int, prompts: Workload) -> int:
    """Returns the size of the largest KV cache."""
    tokens = min(recipe.compute.max_cache_tokens, tokens_to_cache(recipe, ranks, prompts))
    return max(prompts.longest_row + recipe.generation.max_new_tokens, tokens) * kv_bytes_per_token(shape, recipe)


def _merged_bytes(shape: Shape, recipe: Recipe) -> int:
    """Returns the size of the weights that sampling copies to add their adapters, whose matrices come in pairs."""
    if recipe.compute.merge_lora is not True or not recipe.lora.rank or recipe.lora.quantize:
        return 0
    pairs = zip(shape.matrices[::2], shape.matrices[1::2], strict=False)
    return weight_size(recipe) * sum(down * up for down, up in pairs) // recipe.lora.rank**2


def prompts_per_rank(recipe: Recipe, ranks: int) -> int:
    """Returns the most that a rank has in one update."""
    return math.ceil(math.ceil(recipe.train.batch_rows / recipe.rl.minibatches) / ranks)


def _rl_residents(shape: Shape, recipe: Recipe, ranks: int, prompts: Workload, rl: Companions) -> list[Resident]:
    """Assumes that every prompt is the longest, and that every response runs to its limit."""
    settings, prompt, rows = recipe.generation, prompts.longest_row, prompts_per_rank(recipe, ranks)
    responses = settings.responses or 1
    parts = split_responses(prompt, [settings.max_new_tokens] * responses, recipe.compute.max_tokens)
    parts = parts if shape.shares_prefix else [[each] for each in range(responses)]
    longest = prompt + len(parts[0]) * settings.max_new_tokens
    packed = Workload(max(longest, rl.longest_sft_row), longest, 0)
    as_rows = recipe.changed("train", batch_rows=ranks * rows * (len(parts) + bool(recipe.data.sft)))
    tokens, _ = largest_micro_batch(as_rows, ranks, packed)
    # Short responses let more prompts into a micro-batch, and each response attends to its own copy of its prompt.
    packed = replace(packed, repeated=(responses - 1) * min(1, rows * prompt / tokens) * shape.shares_prefix)
    generating = kv_cache_bytes(shape, recipe, ranks, prompts) + inference_bytes(shape, recipe, tokens)
    generating += _merged_bytes(shape, recipe)
    has_copy = recipe.rl.reference and not recipe.lora.rank
    frozen = [_frozen(each, recipe, ranks, tokens, recipe.rl.scorer_bits) for each in rl.scorers]
    frozen += [_frozen(shape, recipe, ranks, tokens)] if has_copy else []
    if recipe.compute.is_sharded:
        generating = whole_bytes(shape, recipe) + max([generating, *(each.working for each in frozen)])
    return [
        _trained(shape, as_rows, ranks, packed),
        *(_trained(each, as_rows.for_critics(), ranks, packed, may_park=True) for each in rl.critics),
        *frozen,
        Resident(0, working=generating),
    ]


def estimate(shape: Shape, recipe: Recipe, nodes: int, workload: Workload) -> Needs:
    compute, rl = recipe.compute, workload.rl
    ranks = nodes * compute.ranks_per_node
    models = _rl_residents(shape, recipe, ranks, workload, rl) if rl else [_trained(shape, recipe, ranks, workload)]
    running = max(each.parked + each.working for each in models)  # the models run one at a time
    on_device = sum(each.weights + each.state - each.parked for each in models) + running
    on_host = PROCESS_BYTES["cuda" if compute.gpus else "cpu"] + sum(each.on_host + each.parked for each in models)
    on_host += BF16_ON_CPU_BYTES if not compute.gpus and recipe.train.precision == "bf16" else 0
    shard = sum(each.shard for each in models)
    # Resuming maps one file of a checkpoint, and copies from it. Saving needs only a few small chunks.
    on_host += 2 * min(recipe.checkpoint.shard_bytes, BYTES_PER_PARAMETER * shard) if compute.gpus else on_device

    export = recipe.exported_weight_bytes * (shape.trainable + shape.frozen)
    checkpoint = BYTES_PER_PARAMETER * sum(each.trainable for each in (shape, *(rl.critics if rl else ())))
    # One more than `keep`, because the oldest checkpoint is deleted only after the new one is complete.
    on_disk = recipe.checkpoint.keep + 1 if recipe.checkpoint.keep else 0
    exports = 3 if recipe.checkpoint.keep_best else 1
    is_quantized = shape.quantized or (rl and recipe.rl.scorer_bits)
    # The export copies the weights to host memory, and writing a part copies that again. Quantizing first loads them
    # there, on every rank. To prove an export, transformers joins the experts in memory instead of mapping the files.
    part = 3 * recipe.exported_weight_bytes * max(shape.outer, *shape.by_layer, 0)
    exporting = min(export, part) if compute.is_sharded and not shape.has_experts else export
    loading = max(whole_bytes(shape, recipe) * bool(is_quantized), *(each.in_passing for each in models))
    return Needs(
        gpu_bytes=int(on_device + CUDA_AND_NCCL_BYTES) if compute.gpus else 0,
        host_bytes=int(compute.ranks_per_node * on_host + max(exporting, loading * compute.ranks_per_node)),
        checkpoint_bytes=checkpoint,
        checkpoints_on_disk=on_disk,
        export_bytes=export,
        disk_bytes=on_disk * checkpoint + exports * export,
    )
