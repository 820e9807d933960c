"""Causal attention over a pack: each suffix attends only to its row's prefix and to itself."""

from collections.abc import Sequence

import torch
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from trainer.batching.packing import RowLengths


def packed_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    rows: Sequence[RowLengths],
    dropout: float,
    only_last: bool = False,
) -> torch.Tensor:
    """Computes attention, from inputs of (tokens, heads, head size) to an output of (queries, heads * head size).

    The prefix and the first suffix are contiguous, so they need one plain causal call. Each other suffix uses a
    lower-right causal bias, which on CUDA runs in the fused kernels without building a mask. With `only_last`, `query`
    holds only each sequence's last token.
    """
    lengths = [length for row in rows for length in (row.prefix + row.suffixes[0], *row.suffixes[1:])]
    # One split, not many slices: the gradient of each slice would be as large as the whole pack.
    pieces = zip(query.split(1 if only_last else lengths), key.split(lengths), value.split(lengths), strict=True)
    outputs = []
    for row in rows:
        first_query, first_key, first_value = next(pieces)
        outputs.append(_causal(first_query, first_key, first_value, dropout))
        for _ in row.suffixes[1:]:
            suffix_query, suffix_key, suffix_value = next(pieces)
            keys = torch.cat([first_key[: row.prefix], suffix_key])
            values = torch.cat([first_value[: row.prefix], suffix_value])
            outputs.append(_causal(suffix_query, keys, values, dropout))
    return torch.cat(outputs).flatten(1)


def _causal(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, dropout: float) -> torch.Tensor:
    is_square = len(query) == len(key)
    bias = None if is_square or len(query) == 1 else causal_lower_right(len(query), len(key))
    if query.is_cuda:  # only one fused CUDA kernel supports grouped-query attention, and not in fp32
        key, value = (_one_per_query_head(each, query.shape[1]) for each in (key, value))
    is_grouped = key.shape[1] != query.shape[1]
    query, key, value = (each.unsqueeze(0).transpose(1, 2) for each in (query, key, value))
    output = scaled_dot_product_attention(query, key, value, bias, dropout, is_square, enable_gqa=is_grouped)
    return output.transpose(1, 2).squeeze(0)


def _one_per_query_head(states: torch.Tensor, heads: int) -> torch.Tensor:
    tokens, kv_heads, size = states.shape
    if kv_heads == heads:
        return states
    return states.unsqueeze(2).expand(tokens, kv_heads, heads // kv_heads, size).reshape(tokens, heads, size)
