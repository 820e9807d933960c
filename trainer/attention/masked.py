"""Attention that the plain causal kernels cannot compute: with a sliding window, a soft cap, or two-way blocks."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.utils.checkpoint import checkpoint

from core.rows.examples import Span
from trainer.attention.plain import causal_attention, fused_attention, one_per_query_head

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
    needs_mask = len(query) if rule.window or rule.softcap else max([0, *(end - first for _, end in rule.blocks)])
    masked, plain = query.split([needs_mask, len(query) - needs_mask])
    for queries in filter(len, masked.split(CHUNK_QUERIES)):
        low, high = rule.visible(first, first + len(queries))
        # Recomputed in the backward pass, because all the chunks' masks together are quadratic in the length.
        inputs = queries, key[low:high], value[low:high], first, low, rule, dropout
        outputs.append(checkpoint(_attend_chunk, *inputs, use_reentrant=False))
        first += len(queries)
    if len(plain):
        outputs.append(causal_attention(plain, key, value, dropout, rule.scale))
    return torch.cat(outputs)


def _attend_chunk(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    first_query: int,
    first_key: int,
    rule: AttentionRule,
    dropout: float,
) -> torch.Tensor:
    mask = rule.mask((first_query, first_query + len(query)), (first_key, first_key + len(key)), query.device)
    if not rule.softcap:
        return fused_attention(query, key, value, mask, dropout, rule.scale)
    # No fused kernel caps its logits. They are in fp32, as in those kernels and in decoding.
    key, value = (one_per_query_head(each, query.shape[1]).transpose(0, 1) for each in (key, value))
    logits = query.transpose(0, 1).float() @ key.mT.float()
    logits = torch.tanh(logits * (rule.scale / rule.softcap)) * rule.softcap
    weights = logits.masked_fill(~mask, -torch.inf).softmax(-1).to(value.dtype)
    return (torch.nn.functional.dropout(weights, dropout) @ value).transpose(0, 1)
