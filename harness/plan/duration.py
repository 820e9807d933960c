"""The expected time of an update and of an RL step, from their FLOPs and their bytes.

Reference: commands > plan > Estimates of time

Time is the FLOPs of the language model on rows of the mean length, at 45% of the GPU's published bf16 rate, and the
bytes sent at the rate of the slowest link: 150 GB/s for NVLink, 15 for PCIe, 8 for PCIe between CPUs, and 10 between
nodes. **No run has checked these rates.** Scattering holds a link for all the gradients, although a rank sends only the
others' shares, and it is hidden behind two thirds of the arithmetic.

ZeRO-3 gathers each layer twice in a pass, which is hidden behind the arithmetic as far as that lasts. Its
reduce-scatter is not hidden. In RL it also gathers the policy once, and each other model in each of its passes.

An RL step has four parts. Every response is taken to run to `generation.max_new_tokens`, so shorter ones take less.

- Sampling computes the prompts, and then reads all the weights and the KV cache for each token, at 70% of the GPU's
  published memory bandwidth. The cache's size sets how many sequences share each read of the weights. This assumes
  that the sampler replays a CUDA graph. Without one it waits for the host, and is slower.
- Scoring is a forward pass of each scorer, critic and reference, and of the policy where the old log-probabilities
  need one.
- Parking copies each model that `compute.frozen_on_host` parks, at 50 GB/s over PCIe 5 and 25 over PCIe 4.
- Training is the updates of the policy and of each critic.

It leaves out images, the optimizer's step, evaluations, saves, DPO's reference, RL's SFT term, the unpacking of
quantized weights, and the extra pass of an update that is longer than the mean. With no GPU here, H100s on NVLink are
assumed. There is no estimate for offloading, fp32, a CPU or a GPU whose rate is unknown.
"""

import math
from collections import Counter
from dataclasses import dataclass, replace

from core.architectures.shape import Shape
from core.recipe.schema import Recipe
from core.rows.balancing import split_responses
from harness.estimates.needs import (
    Companions,
    Workload,
    kv_bytes_per_token,
    kv_cache_bytes,
    parks,
    weight_size,
    whole_bytes,
)
from harness.launch.nvml import Gpu, GpuSurvey
from harness.plan.rates import LINK_BYTES_PER_SECOND, Rates, rates_of

BACKWARD_SHARE = 2 / 3


@dataclass(frozen=True)
class RlStep:
    sequences_at_once: int
    """How many a rank samples together."""
    sampling_seconds: float
    scoring_seconds: float
    parking_seconds: float
    training_seconds: float

    @property
    def seconds(self) -> float:
        return self.sampling_seconds + self.scoring_seconds + self.parking_seconds + self.training_seconds


@dataclass(frozen=True)
class Duration:
    """In RL, the update is the policy's."""

    gpu: str
    link: str | None
    is_assumed: bool
    """Whether the GPUs are not this host's."""
    passes: int
    update_flops: float
    update_bytes: float
    """What a rank sends in an update of the mean size."""
    compute_seconds: float
    communication_seconds: float
    update_seconds: float
    step_seconds: float
    rl: RlStep | None = None


@dataclass(frozen=True)
class Rows:
    """Packed rows that are all alike."""

    count: int
    tokens: float
    context: float
    """The length of the sequences within a row."""
    parts: int = 1
    """The number of rows that each is split into, if it is too long for a micro-batch."""


def expected_duration(
    shape: Shape, recipe: Recipe, nodes: int, workload: Workload, gpus: list[Gpu], found: GpuSurvey
) -> Duration | None:
    """Returns None on the CPU, in fp32, for an unknown GPU, and with offloading."""
    compute, ranks = recipe.compute, nodes * recipe.compute.ranks_per_node
    rates = rates_of(gpus, found, nodes, ranks)
    if not (compute.gpus and rates) or compute.offload or recipe.train.precision != "bf16":
        return None
    if workload.rl:
        return _rl_duration(shape, recipe, ranks, workload, workload.rl, rates)
    return _update(shape, recipe, ranks, Rows(recipe.train.batch_rows, workload.mean_row, workload.mean_row), rates)


def _layer_flops(shape: Shape, context: float) -> float:
    """Counts one layer's forward pass, for one token."""
    linear = 2 * shape.width * (2 * shape.width + 2 * shape.key_width + (3 if shape.is_gated else 2) * shape.mlp_width)
    return linear + 2 * shape.width * context


def _forward_flops(shape: Shape, context: float) -> float:
    return shape.layers * _layer_flops(shape, context) + 2 * shape.width * shape.vocabulary


def _sending(size: float, rates: Rates) -> float:
    return size / LINK_BYTES_PER_SECOND[rates.link] if rates.link else 0.0


def _update(shape: Shape, recipe: Recipe, ranks: int, rows: Rows, rates: Rates) -> Duration:
    compute, link = recipe.compute, rates.link
    layers = (2 if recipe.lora.rank else 3) * shape.layers + min(compute.recomputed, shape.layers)
    flops = rows.count * rows.tokens * (layers * _layer_flops(shape, rows.context) + 8 * shape.width * shape.vocabulary)
    computing = flops / min(ranks, rows.count) / rates.flops
    own = math.ceil(rows.count / ranks)
    passes = min(own * rows.parts, math.ceil(own * rows.tokens / compute.max_tokens))
    size, others = weight_size(recipe) * shape.trainable, (ranks - 1) / ranks
    whole = _sending(size, rates)  # the time for all the gradients to cross a link
    gathered = others * size  # the new weights, after the step
    if compute.is_sharded:
        layers_bytes, copies = (
            (2 * passes * others * weight_size(recipe) * sum(shape.by_layer)),
            1 if compute.reduction == "scatter" else 2,
        )
        sent, gathered = layers_bytes + passes * copies * others * size, others * weight_size(recipe) * shape.outer
        reducing, hidden = _sending(sent, rates), min(_sending(layers_bytes, rates), computing)
    elif compute.reduction == "scatter":
        # A rank sends only the others' gradients, but they take turns, so its link is held for all of them.
        sent, reducing = passes * others * size, passes * whole
        hidden = min(reducing, BACKWARD_SHARE * computing)
    else:
        sent, reducing, hidden = passes * 2 * others * size, passes * 2 * others * whole, 0
    communicating = reducing + _sending(gathered, rates)
    seconds = computing + communicating - hidden
    return Duration(
        gpu=rates.gpu,
        link=link,
        is_assumed=rates.is_assumed,
        passes=passes,
        update_flops=flops,
        update_bytes=sent + gathered,
        compute_seconds=computing,
        communication_seconds=communicating,
        update_seconds=seconds,
        step_seconds=seconds,
    )


def _rl_duration(shape: Shape, recipe: Recipe, ranks: int, prompts: Workload, rl: Companions, rates: Rates) -> Duration:
    settings, prompt, new_tokens = recipe.rl, prompts.mean_row, recipe.generation.max_new_tokens
    own, responses = math.ceil(recipe.train.batch_rows / ranks), recipe.generation.responses or 1

    def rollout(model: Shape, count: int) -> Rows:
        split = split_responses(round(prompt), [new_tokens] * responses, recipe.compute.max_tokens)
        parts = len(split) if model.shares_prefix else responses
        return Rows(count, parts * prompt + responses * new_tokens, prompt + new_tokens, parts)

    updates, minibatch = (
        settings.epochs * settings.minibatches,
        math.ceil(recipe.train.batch_rows / settings.minibatches),
    )
    update = _update(shape, recipe, ranks, rollout(shape, minibatch), rates)
    critics = [_update(each, recipe.for_critics(), ranks, rollout(each, minibatch), rates) for each in rl.critics]

    scorers = list((Counter(rl.scorers) - Counter(rl.gold)).elements())
    # PPO's and RLOO's advantages depend on the old log-probabilities. Otherwise a single update gives them itself.
    needs_old = bool(rl.critics) or updates > 1 or (settings.variant == "rloo" and recipe.loss.kl > 0)
    has_copy = bool(settings.reference) and not recipe.lora.rank

    def gathering(model: Shape) -> float:
        return _sending((ranks - 1) / ranks * whole_bytes(model, recipe), rates) * recipe.compute.is_sharded

    def reading(model: Shape, is_gathered: bool) -> float:
        tokens = own * rollout(model, own).tokens
        computing = tokens * _forward_flops(model, prompt + new_tokens) / rates.flops
        return max(computing, is_gathered * math.ceil(tokens / recipe.compute.max_tokens) * gathering(model))

    scoring = sum(reading(each, not settings.scorer_bits) for each in scorers)
    scoring += sum(reading(each, True) for each in (*rl.critics, *[shape] * has_copy))
    scoring += (needs_old + bool(settings.reference) - has_copy) * reading(shape, False)

    parked = sum(each.trainable + each.frozen - each.quantized for each in scorers)
    parked += 2 * sum(each.frozen - each.quantized for each in rl.critics)  # for the values, and for the updates
    parked += shape.parameters * has_copy

    at_once, sampling = _sampling(shape, recipe, ranks, prompts, rates)
    step = RlStep(
        sequences_at_once=at_once,
        sampling_seconds=sampling + gathering(shape),
        scoring_seconds=scoring,
        parking_seconds=weight_size(recipe) * parked / rates.host_bytes if parks(recipe) else 0.0,
        training_seconds=updates * sum(each.update_seconds for each in (update, *critics)),
    )
    return replace(update, step_seconds=step.seconds, rl=step)


def _sampling(shape: Shape, recipe: Recipe, ranks: int, prompts: Workload, rates: Rates) -> tuple[int, float]:
    """Returns how many sequences a rank samples at once, and the seconds for all of a step's."""
    prompt, new_tokens = prompts.mean_row, recipe.generation.max_new_tokens
    responses, token_bytes = recipe.generation.responses or 1, kv_bytes_per_token(shape, recipe)
    sequences = math.ceil(recipe.train.batch_rows / ranks) * responses
    sharing = responses if shape.shares_prefix else 1
    whole_groups, rest = divmod(
        kv_cache_bytes(shape, recipe, ranks, prompts) / token_bytes, prompt + sharing * new_tokens
    )
    at_once = min(sequences, max(1, int(whole_groups * sharing + max(0, rest - prompt) // new_tokens)))
    prompt_tokens = prompt * sequences / min(sharing, at_once)

    weights = math.ceil(sequences / at_once) * weight_size(recipe) * (shape.trainable + shape.frozen)
    cache = token_bytes * (prompt_tokens + sequences * new_tokens / 2)  # on average, half of a response is there
    arithmetic = sequences * _forward_flops(shape, prompt + new_tokens) / rates.flops  # the limit for very many
    decoding = new_tokens * max((weights + cache) / rates.memory_bytes, arithmetic)
    return at_once, decoding + prompt_tokens * shape.layers * _layer_flops(shape, prompt) / rates.flops
