"""Attention that the plain causal kernels cannot compute: with a sliding window, a soft cap, or two-way blocks."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.utils.checkpoint import checkpoint

from core.data.examples import Span
from trainer.models.attention import fused_attention, one_per_query_head

CHUNK_QUERIES = 512
"""Queries are taken this many at a time, with only the keys that they can see, so memory is linear in the length."""


@dataclass(frozen=True)
class AttentionRule:
    scale: float
    window: int | None = None
    """A query sees this many tokens back, counting itself."""
    softcap: float | None = None
    blocks: Sequence[Span] = ()
    """Within each of these spans, a query also sees the later tokens."""

    def visible(self, first: int, end: int) -> Span:
        """Returns the span of keys that any of these queries can see."""
        last_key = max([end, *(block_end for start, block_end in self.blocks if start < end)])
        return max(0, first + 1 - self.window) if self.window else 0, last_key

    def mask(self, queries: Span, keys: Span, device: torch.device) -> torch.Tensor:
        query, key = torch.arange(*queries, device=device)[:, None], torch.arange(*keys, device=device)
        sees = key <= query
        for start, end in self.blocks:
            if start < queries[1] and queries[0] < end:
                sees |= (start <= query) & (key < end)
        return sees & (key > query - self.window) if self.window else sees


def masked_attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, rule: AttentionRule, dropout: float
) -> torch.Tensor:
    """Attends within one sequence, on (tokens, heads, head size). The queries are those of its last tokens."""
    outputs, first = [], len(key) - len(query)
    for queries in query.split(CHUNK_QUERIES):
        span = first, first + len(queries)
        low, high = rule.visible(*span)
        inputs = queries, key[low:high], value[low:high], rule.mask(span, (low, high), query.device)
        if rule.softcap:  # no fused kernel caps its logits, and recomputing them spares keeping them
            outputs.append(checkpoint(_capped, *inputs, rule, dropout, use_reentrant=False))
        else:
            outputs.append(fused_attention(*inputs, dropout, rule.scale))
        first += len(queries)
    return torch.cat(outputs)


def _capped(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor, rule: AttentionRule, dropout: float
) -> torch.Tensor:
    assert rule.softcap
    key, value = (one_per_query_head(each, query.shape[1]).transpose(0, 1) for each in (key, value))
    logits = (query.transpose(0, 1) @ key.mT).float()
    logits = torch.tanh(logits * (rule.scale / rule.softcap)) * rule.softcap
    weights = logits.masked_fill(~mask, -torch.inf).softmax(-1).to(value.dtype)
    return (torch.nn.functional.dropout(weights, dropout) @ value).transpose(0, 1)
