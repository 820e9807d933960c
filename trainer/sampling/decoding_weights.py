"""Arranges a policy's weights for steps of few tokens. The model's own weights are only read.

Reference: models > Kernels > Weights while sampling

- With `compute.merge_lora`, a step uses a copy of each adapted weight with its adapter added, unless it is quantized.
  In bf16 the sum is rounded up or down at random, by a fixed pattern, so that the copy is right on average. Rounding to
  the nearest value would drop every update that is under half a step of bf16, as early ones all are.
- A layer's query, key and value projections are one product, and so are its gate and up projections, wherever they are
  copied anyway or lie next to each other in memory, as trained weights do.
- On a CPU, up to 1 GiB of the weights are copied into oneDNN's layout, which is faster for a few rows.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import nn
from torch.nn.functional import linear

from trainer.attention.linear import is_plain_linear, onednn_linear, suits_onednn
from trainer.batching.packing import send
from trainer.models.networks import Policy

MAX_BLOCKED_BYTES = 2**30
"""The copies take host memory, so a large model has them only for its first layers."""
SAME_INPUT = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
Forward = Callable[[torch.Tensor], torch.Tensor]


class DecodingWeights:
    def __init__(self, policy: Policy, rows: int, merges: bool) -> None:
        """`rows` is how many tokens a step usually has."""
        self._rows, self._room = rows, MAX_BLOCKED_BYTES
        self._forwards: dict[nn.Module, Forward] = {}
        if not policy.holder.is_whole:
            return
        for layers in _groups_in(policy.backbone.layers, merges):
            self._add(layers)
        for layer in filter(is_plain_linear, policy.head.modules()):
            self._add([layer])

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Meanwhile, the linear layers have no gradient."""
        for layer, forward in self._forwards.items():
            vars(layer)["forward"] = forward
        try:
            yield
        finally:
            for layer in self._forwards:
                del vars(layer)["forward"]

    def _add(self, layers: Sequence[Any]) -> None:
        """The layers read the same input."""
        size = sum(each.weight.nbytes for each in layers)
        if suits_onednn(layers[0].weight) and size <= self._room:
            self._room -= size
            blocked = torch.ops.mkldnn._reorder_linear_weight(_copy_of(layers), self._rows)
            self._join(layers, partial(onednn_linear, blocked, _bias_of(layers)))
            return
        if adapted := [each for each in layers if not is_plain_linear(each)]:
            self._join(adapted, partial(linear, weight=_copy_of(adapted), bias=_bias_of(adapted)))
        for run in _neighbours([each for each in layers if is_plain_linear(each)]):
            if len(run) > 1:
                self._join(run, partial(linear, weight=_view_of(run), bias=_bias_of(run)))

    def _join(self, layers: Sequence[Any], product: Forward) -> None:
        joined = JoinedProduct(product, [len(each.weight) for each in layers])
        for index, layer in enumerate(layers):
            self._forwards[layer] = partial(joined, index) if len(layers) > 1 else product


class JoinedProduct:
    """The first of its layers that is given some states computes the outputs of them all."""

    def __init__(self, product: Forward, widths: list[int]) -> None:
        self._product, self._widths = product, widths
        self._states: torch.Tensor | None = None
        self._outputs: dict[int, torch.Tensor] = {}

    def __call__(self, index: int, states: torch.Tensor) -> torch.Tensor:
        if states is not self._states or index not in self._outputs:
            self._outputs = dict(enumerate(self._product(states).split_with_sizes(self._widths, -1)))
        output = self._outputs.pop(index)
        self._states = states if self._outputs else None
        return output


def _groups_in(module: nn.Module, merges: bool) -> Iterator[list[nn.Module]]:
    """Yields the plain linear layers, and those whose adapters are to be merged, with any that read the same input."""
    taken: dict[str, Any] = {}
    for name, child in module.named_children():
        if is_plain_linear(child) or (merges and is_plain_linear(getattr(child, "base_layer", child))):
            taken[name] = child
        else:
            yield from _groups_in(child, merges)
    for names in SAME_INPUT:
        if taken.keys() >= set(names) and len({taken[name].weight.shape[1] for name in names}) == 1:
            yield [taken.pop(name) for name in names]
    yield from ([each] for each in taken.values())


def _neighbours(layers: Sequence[Any]) -> list[list[Any]]:
    """Splits the layers into runs whose weights follow each other in one buffer, as the engine's do."""
    runs = [[each] for each in layers[:1]]
    for before, layer in pairwise(layers):
        one, other = before.weight, layer.weight
        is_next = one.storage_offset() + one.numel() == other.storage_offset()
        if is_next and one.untyped_storage() is other.untyped_storage() and one.stride() == other.stride():
            runs[-1].append(layer)
        else:
            runs.append([layer])
    return runs


def _view_of(layers: Sequence[Any]) -> torch.Tensor:
    first: torch.Tensor = layers[0].weight.detach()
    return first.as_strided((sum(len(each.weight) for each in layers), first.shape[1]), first.stride())


def _bias_of(layers: Sequence[Any]) -> torch.Tensor | None:
    if all(each.bias is None for each in layers):
        return None
    return torch.cat([each.weight.new_zeros(len(each.weight)) if each.bias is None else each.bias for each in layers])


def _copy_of(layers: Sequence[Any]) -> torch.Tensor:
    first: torch.Tensor = layers[0].weight
    if len(layers) == 1 and is_plain_linear(layers[0]):
        return first
    starts = [0, *accumulate(len(each.weight) for each in layers)]
    weight = first.new_empty((starts[-1], first.shape[1]))
    for layer, (start, end) in zip(layers, pairwise(starts), strict=True):
        if is_plain_linear(layer):
            weight[start:end] = layer.weight
        else:
            _merge(layer, weight[start:end])
    return weight


def _merge(layer: Any, target: torch.Tensor) -> None:
    from trainer.models.adapters import merged_rows  # peft takes a second to import

    generator, start = torch.Generator().manual_seed(0), 0
    for _, merged in merged_rows(layer):
        target[start : start + len(merged)] = merged if target.dtype == merged.dtype else _to_bf16(merged, generator)
        start += len(merged)


def _to_bf16(exact: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Rounds an fp32 matrix in place, by adding noise to the 16 bits that bf16 lacks and then clearing them."""
    noise = torch.randint(2**16, (sum(exact.shape),), generator=generator, dtype=torch.int32)
    of_rows, of_columns = send(noise, exact.device).split_with_sizes(list(exact.shape))
    exact.view(torch.int32).add_((of_rows[:, None] + of_columns).bitwise_and_(0xFFFF)).bitwise_and_(-0x10000)
    return exact
