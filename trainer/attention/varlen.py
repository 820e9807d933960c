"""Attention over a whole pack in one launch of CUDA's variable-length flash kernel.

Each sequence's own queries already lie together. Its keys and values are gathered, and the kernel aligns its causal
mask to their end. Its backward pass is deterministic under `torch.use_deterministic_algorithms`.
"""

from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate

import torch

from trainer.batching.packing import RowLengths, send, sequence_spans

HEAD_SIZES = (*range(8, 193, 8), 256)
"""Some GPUs have no backward pass for the sizes between the last two."""


@dataclass(frozen=True)
class Sequences:
    keys: torch.Tensor | None
    """Where each sequence's keys are in the pack, or None if no token is shared."""
    query_starts: torch.Tensor
    key_starts: torch.Tensor
    most_queries: int
    most_keys: int


def takes(query: torch.Tensor) -> bool:
    return query.dtype == torch.bfloat16 and query.shape[-1] in HEAD_SIZES


def varlen_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    rows: tuple[RowLengths, ...],
    scale: float | None,
    only_last: bool,
) -> torch.Tensor:
    found = sequences_of(rows, only_last, query.device)
    key, value = (
        each.contiguous() if found.keys is None else each.index_select(0, found.keys) for each in (key, value)
    )
    lengths = found.query_starts, found.key_starts, found.most_queries, found.most_keys
    output: torch.Tensor = torch.ops.aten._flash_attention_forward(
        query.contiguous(), key, value, *lengths, dropout_p=0.0, is_causal=True, return_debug_mask=False, scale=scale
    )[0]
    return output


@lru_cache(maxsize=32)  # every layer has the same, and a server has a pack on each GPU
def sequences_of(rows: tuple[RowLengths, ...], only_last: bool, device: torch.device) -> Sequences:
    own, keys = zip(*sequence_spans(rows), strict=True)
    queries = [1 if only_last else end - start for start, end in own]
    counts = [sum(end - first for first, end in spans) for spans in keys]
    places = torch.cat([torch.arange(*span) for spans in keys for span in spans])
    query_starts, key_starts = (
        send(torch.tensor([*accumulate(each, initial=0)], dtype=torch.int32), device) for each in (queries, counts)
    )
    gathered = send(places, device) if len(places) > own[-1][1] else None
    return Sequences(gathered, query_starts, key_starts, max(queries), max(counts))
