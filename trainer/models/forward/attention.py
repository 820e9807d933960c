"""Our packed attention, in the form in which a transformers layer calls it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AttentionInterface

from trainer.batching.packing import RowLengths
from trainer.models.attention import causal_attention, sequence_pieces
from trainer.models.kv_cache import KvCache
from trainer.models.masked_attention import AttentionRule, masked_attention

NAME = "scorewright_packed"


@dataclass(frozen=True)
class PackedRows:
    """Given to `forward` as `packed_rows`, which transformers passes on to each layer's attention."""

    rows: Sequence[RowLengths]
    attends_within_images: bool
    cache: KvCache | None = None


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
    if packed_rows.cache and packed_rows.cache.is_decoding:
        return packed_rows.cache.attend(query, key, value, scaling, sliding_window, softcap)[None], None
    if packed_rows.cache:
        packed_rows.cache.store_prompts(key, value)
    outputs = []
    for row, queries, keys, values in sequence_pieces(query, key, value, packed_rows.rows):
        # Images are in the prefix, whose queries are in a row's first piece.
        blocks = row.image_spans if packed_rows.attends_within_images and len(queries) == len(keys) else ()
        window = sliding_window if sliding_window and sliding_window < len(keys) else None
        if window or blocks or softcap:
            rule = AttentionRule(scaling or queries.shape[-1] ** -0.5, window, softcap, blocks)
            outputs.append(masked_attention(queries, keys, values, rule, dropout))
        else:
            outputs.append(causal_attention(queries, keys, values, dropout, scaling))
    return torch.cat(outputs)[None], None


AttentionInterface.register(NAME, _attend)
