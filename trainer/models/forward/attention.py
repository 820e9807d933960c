"""Our packed attention, in the form in which a transformers layer calls it."""

from typing import Any

import torch
from transformers import AttentionInterface

from trainer.attention.attend import PackedRows, attend

NAME = "scorewright_packed"


def _attend(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    *,
    packed_rows: PackedRows,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    """Takes (1, heads, tokens, head size), and returns (1, tokens, heads, head size).

    Any other argument is ignored. If that matters to a model, it fails the proof.
    """
    query, key, value = (each.squeeze(0).transpose(0, 1) for each in (query, key, value))
    return attend(
        query, key, value, packed_rows, dropout=dropout, scale=scaling, window=sliding_window, softcap=softcap
    )[None], None


AttentionInterface.register(NAME, _attend)
