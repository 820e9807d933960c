"""Attention over a pack on the CPU, by oneDNN's fp32 products, a block of queries at a time.

torch's flash kernel multiplies with MKL, which leaves AVX-512 unused on AMD's CPUs. Here a block of queries meets all
the keys that it sees at once, so a plain softmax serves, and the backward pass computes it again. oneDNN takes
milliseconds to compile a product for a new shape, so queries and keys are padded with zeros to a few sizes.

A thread takes one key head of one sequence. The gradients of shared keys are added afterwards, in a fixed order.

Reference: models > Kernels > When blocks are not used

A rank that records `blocked` still uses `tiled` in these cases:

- The sequences average under 512 tokens, each weighted by the tokens that it computes, or one has over 2,048.
- So many sequences share a prompt that the micro-batch would be over three times as long without sharing.
- The head size times the query heads for each key head is under 128.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from trainer.attention.linear import onednn_linear
from trainer.attention.workers import side_by_side
from trainer.batching.packing import RowLengths, sequence_spans

BLOCK_QUERIES, BLOCK_ROWS, SIZE_STEP = 256, 512, 64
"""A block has fewer queries where their heads would give its products many more rows than that."""
MIN_KEYS, MIN_WIDTH = 512, 128
"""With fewer keys to a token's sequence, or narrower queries to a key head, the calls cost what the products save."""
MAX_KEYS, MAX_COPIES = 2048, 3
"""These bound a thread's logits, the shapes in oneDNN's cache, and the copies of keys that sequences share."""


class QueryBlock(NamedTuple):
    queries: slice
    """Of the sequence's own tokens."""
    keys: slice
    mask: torch.Tensor
    """(queries, 1, last keys). Every query sees the keys before these."""


class Task(NamedTuple):
    queries: slice
    keys: torch.Tensor
    """Both are places in the pack."""
    key_head: int
    blocks: list[QueryBlock]


def blocks_pay(query: torch.Tensor, key: torch.Tensor, rows: Sequence[RowLengths]) -> bool:
    lengths = [
        (end - start, sum(last - first for first, last in spans)) for (start, end), spans in sequence_spans(rows)
    ]
    return (
        query.shape[1] // key.shape[1] * query.shape[2] >= MIN_WIDTH
        and sum(own * keys for own, keys in lengths) >= MIN_KEYS * len(key)
        and sum(keys for _, keys in lengths) <= MAX_COPIES * len(key)
        and max(keys for _, keys in lengths) <= MAX_KEYS
    )


def blocked_attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, rows: tuple[RowLengths, ...], scale: float | None
) -> torch.Tensor:
    grouped = torch.unflatten(query, 1, (key.shape[1], -1))
    tasks = _tasks(rows, *grouped.shape[1:3])
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    output: torch.Tensor = _Blocked.apply(grouped, key, value, tasks, scale)  # type: ignore[no-untyped-call]
    return output.flatten(1, 2)


@lru_cache(maxsize=4)
def _tasks(rows: tuple[RowLengths, ...], key_heads: int, group: int) -> list[Task]:
    """The longest come first, so that the threads end together."""
    tasks, size = list[Task](), min(BLOCK_QUERIES, _padded_size(-(-BLOCK_ROWS // group)))
    for (start, end), spans in sequence_spans(rows):
        keys, own = torch.cat([torch.arange(*span) for span in spans]), end - start
        blocks = [_block(first, min(size, own - first), len(keys) - own + first) for first in range(0, own, size)]
        tasks += (Task(slice(start, end), keys, head, blocks) for head in range(key_heads) if blocks)
    return sorted(tasks, key=lambda task: -sum(len(block.mask) * block.keys.stop for block in task.blocks))


def _block(first: int, queries: int, earlier: int) -> QueryBlock:
    queries, keys = _padded_size(queries), _padded_size(earlier + queries)
    mask = torch.full((queries, keys - earlier), -torch.inf, dtype=torch.float32).triu_(1)
    return QueryBlock(slice(first, first + queries), slice(keys), mask[:, None])


def _padded_size(count: int) -> int:
    return count + -count % SIZE_STEP


def _padded(states: torch.Tensor, tokens: int) -> torch.Tensor:
    result = states.new_zeros((tokens, *states.shape[1:]), dtype=torch.float32)
    result[: len(states)] = states
    return result


def _own_queries(task: Task, states: torch.Tensor) -> torch.Tensor:
    return _padded(states[task.queries, task.key_head], task.blocks[-1].queries.stop)


def _own_keys(task: Task, states: torch.Tensor) -> torch.Tensor:
    return _padded(states[:, task.key_head].index_select(0, task.keys), task.blocks[-1].keys.stop)


def _product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """oneDNN copies a transposed `left`, but not a transposed `right`."""
    return onednn_linear(right.T, None, left)


def _probabilities(query: torch.Tensor, key: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    logits = _product(query, key.T)
    logits.view(len(mask), -1, len(key))[..., -mask.shape[-1] :].add_(mask)
    return logits.softmax(-1)


class _Blocked(torch.autograd.Function):
    """The queries are (tokens, key heads, query heads of each, head size)."""

    @staticmethod
    def forward(
        context: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, tasks: list[Task], scale: float
    ) -> torch.Tensor:
        output = query.new_empty(query.shape)

        def attend(task: Task) -> None:
            own, own_key, own_value = (
                _own_queries(task, query).mul_(scale),
                _own_keys(task, key),
                _own_keys(task, value),
            )
            for queries, keys, mask in task.blocks:
                block = own[queries].flatten(0, 1)
                block.copy_(_product(_probabilities(block, own_key[keys], mask), own_value[keys]))
            output[task.queries, task.key_head] = own[: task.queries.stop - task.queries.start]

        side_by_side(attend, tasks, query.device)
        context.save_for_backward(query, key, value)
        context.tasks, context.scale = tasks, scale
        return output

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        query, key, value = context.saved_tensors
        of_query = query.new_empty(query.shape)

        def differentiate(task: Task) -> torch.Tensor:
            """Returns the gradients of the task's keys and of its values."""
            own, own_gradient = _own_queries(task, query).mul_(context.scale), _own_queries(task, gradient)
            own_key, own_value = _own_keys(task, key), _own_keys(task, value)
            sums = own_key.new_zeros((2, *own_key.T.shape))
            for queries, keys, mask in task.blocks:
                block, of_output = own[queries].flatten(0, 1), own_gradient[queries].flatten(0, 1)
                probabilities = _probabilities(block, own_key[keys], mask)
                of_logits = torch._softmax_backward_data(
                    _product(of_output, own_value[keys].T), probabilities, -1, torch.float32
                )
                sums[0, :, keys].add_(_product(block.T, of_logits))
                sums[1, :, keys].add_(_product(of_output.T, probabilities))
                torch.mul(_product(of_logits, own_key[keys]), context.scale, out=block)
            of_query[task.queries, task.key_head] = own[: task.queries.stop - task.queries.start]
            return sums.mT[:, : len(task.keys)].contiguous()

        totals = key.new_zeros((2, key.shape[1], len(key), key.shape[2]), dtype=torch.float32)
        for task, parts in zip(context.tasks, side_by_side(differentiate, context.tasks, query.device), strict=True):
            for total, part in zip(totals[:, task.key_head], parts, strict=True):
                total.index_add_(0, task.keys, part)
        return of_query, *totals.transpose(1, 2).to(key.dtype, memory_format=torch.contiguous_format), None, None
