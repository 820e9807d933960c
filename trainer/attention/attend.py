"""Causal attention over a pack: each suffix attends only to its row's prefix and to itself."""

from collections.abc import Sequence

import torch

from trainer.attention.blocked import blocked_attention, blocks_pay
from trainer.attention.plain import plain_attention
from trainer.attention.selected import KERNELS
from trainer.attention.tiled import tiled_attention
from trainer.attention.varlen import takes, varlen_attention
from trainer.batching.packing import RowLengths


def packed_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    rows: Sequence[RowLengths],
    dropout: float,
    scale: float | None = None,
    only_last: bool = False,
) -> torch.Tensor:
    """Takes and returns (tokens, heads, head size). With `only_last`, `query` holds only each sequence's last token."""
    if not dropout and key.shape == value.shape:
        if KERNELS.attention == "varlen" and takes(query):
            return varlen_attention(query, key, value, tuple(rows), scale, only_last)
        if KERNELS.attention in ("tiled", "blocked") and not (only_last or query.is_cuda):
            in_blocks = KERNELS.attention == "blocked" and blocks_pay(query, key, rows)
            return (blocked_attention if in_blocks else tiled_attention)(query, key, value, tuple(rows), scale)
    return plain_attention(query, key, value, rows, dropout, scale, only_last)
