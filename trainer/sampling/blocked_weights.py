"""Speeds up decoding on a CPU, where a product with few rows spends much of its time rearranging the weights.

Reference: models > Kernels > Decoding on a CPU

Decoding uses a copy of up to 1 GiB of the weights in oneDNN's layout, which is faster for a few rows.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import nn

from trainer.attention.linear import is_plain_linear, onednn_linear

MAX_BYTES = 2**30
"""The copies take host memory, so a large model has them only for its first layers."""
ONEDNN = torch.ops.mkldnn


@contextmanager
def blocked_weights(modules: Iterable[nn.Module], rows: int) -> Iterator[None]:
    """Meanwhile, plain linear layers use a copy of their weights in oneDNN's layout. They then have no gradient."""
    layers, room = [], MAX_BYTES
    for each in modules:
        if is_plain_linear(each) and _is_supported(each.weight) and (room := room - each.weight.nbytes) >= 0:
            layers.append(each)
    try:
        for layer in layers:
            vars(layer)["forward"] = partial(
                onednn_linear, ONEDNN._reorder_linear_weight(layer.weight, rows), layer.bias
            )
        yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)


def _is_supported(weight: torch.Tensor) -> bool:
    is_bf16_supported = weight.dtype == torch.bfloat16 and ONEDNN._is_mkldnn_bf16_supported()
    return weight.is_cpu and (weight.dtype == torch.float32 or is_bf16_supported)
