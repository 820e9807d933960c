"""Our packed attention, in the form in which a transformers layer calls it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AttentionInterface

from trainer.attention.attend import packed_attention
from trainer.attention.kv_cache import KvCache
from trainer.attention.masked import AttentionRule, masked_attention
from trainer.attention.plain import causal_attention, sequence_pieces
from trainer.batching.packing import RowLengths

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
    rows, outputs = packed_rows.rows, []
    is_windowed = sliding_window and any(sliding_window < each.longest for each in rows)
    if not (is_windowed or softcap or (packed_rows.attends_within_images and any(each.image_spans for each in rows))):
        return packed_attention(query, key, value, rows, dropout, scaling)[None], None
    for row, queries, keys, values in sequence_pieces(query, key, value, rows):
        # Only the piece that computes the images has their queries.
        has_images = row.image_spans and len(keys) - len(queries) <= row.image_spans[0][0]
        blocks = row.image_spans if packed_rows.attends_within_images and has_images else ()
        window = sliding_window if sliding_window and sliding_window < len(keys) else None
        if window or blocks or softcap:
            rule = AttentionRule(scaling or queries.shape[-1] ** -0.5, window, softcap, blocks)
            outputs.append(masked_attention(queries, keys, values, rule, dropout))
        else:
            outputs.append(causal_attention(queries, keys, values, dropout, scaling))
    return torch.cat(outputs)[None], None


AttentionInterface.register(NAME, _attend)
