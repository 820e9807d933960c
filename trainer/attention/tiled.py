"""Attention over a pack on the CPU, in tiles that leave out what is masked.

The CPU's flash kernel computes keys 512 at a time, masked or not, and takes a suffix only with a mask. So it is given a
tile: a few keys, and all the queries of the row that see them. The tiles' outputs are merged by their log-sum-exps.
Given the merged ones, the kernel's backward pass returns exactly a tile's part of the gradients.

That pass gives a key head only one thread, so the threads take whole rows, or a long row's heads. Each writes only its
own tokens, and no sum's order depends on timing.

The tiles are computed in fp32. In bf16 the kernel has oneDNN compile a product for every new shape, and a pack of short
rows has more shapes than its cache holds.
"""

from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from trainer.attention.workers import side_by_side
from trainer.batching.packing import RowLengths

TILE_KEYS = 224
"""With fewer, the kernel loses more speed than the smaller masked corners save."""
LONG_ROW = 512


class Tile(NamedTuple):
    queries: tuple[slice, ...]
    keys: tuple[slice, ...]
    """Both index (1, heads, tokens, ...)."""
    is_causal: bool
    """If so, the first query is the first key's token. If not, the keys are another row's."""
    is_first: bool
    """Whether no earlier tile has these queries."""


def tiled_attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, rows: tuple[RowLengths, ...], scale: float | None
) -> torch.Tensor:
    # The kernel takes (1, heads, tokens, head size), with any strides but the last.
    inputs = (
        (each if each.stride(-1) == 1 else each.contiguous()).transpose(0, 1)[None] for each in (query, key, value)
    )
    tasks = _tasks(rows, key.shape[1], query.shape[1] // key.shape[1])
    output: torch.Tensor = _Tiled.apply(*inputs, tasks, scale)  # type: ignore[no-untyped-call]
    return output.squeeze(0).transpose(0, 1)


@lru_cache(maxsize=4)
def _tasks(rows: tuple[RowLengths, ...], key_heads: int, group: int) -> list[list[Tile]]:
    """Returns the tiles that one thread computes in turn, the longest rows' first."""
    tasks, start = list[tuple[int, list[Tile]]](), 0
    for row in rows:
        for first, end in pairwise(range(key_heads + 1) if row.tokens > LONG_ROW else (0, key_heads)):
            query_heads, heads = (slice(None), slice(first * group, end * group)), (slice(None), slice(first, end))
            tiles = [
                Tile((*query_heads, queries), (*heads, keys), is_causal, is_first)
                for queries, keys, is_causal, is_first in _tiles(row, start)
            ]
            tasks.append((row.tokens * row.longest * (end - first), tiles))
        start += row.tokens
    return [tiles for _, tiles in sorted(tasks, key=lambda task: -task[0])]


def _tiles(row: RowLengths, start: int) -> Iterator[tuple[slice, slice, bool, bool]]:
    whole = slice(start, start + row.tokens)
    for index, length in enumerate((row.prefix, *row.suffixes)):
        count, end = max(1, round(length / TILE_KEYS)), start + length
        for first, last in pairwise(start + length * at // count for at in range(count + 1) if length):
            is_first = first == start and not (index and row.prefix)
            yield slice(first, end if index else whole.stop), slice(first, last), True, is_first
        start = end
    yield from ((whole, slice(*span), False, False) for span in row.borrowed)


def _by_token(like: torch.Tensor) -> torch.Tensor:
    """Allocates a tensor in which each token's heads lie together, as the linear layers want them."""
    return like.new_empty(like.transpose(1, 2).shape).transpose(1, 2)


class _Tiled(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        tasks: list[list[Tile]],
        scale: float | None,
    ) -> torch.Tensor:
        inputs = query, key, value
        query, key, value = (each.float() for each in inputs)
        output, totals = _by_token(query), _by_token(query[..., 0])

        def attend(tiles: list[Tile]) -> None:
            for queries, keys, is_causal, is_first in tiles:
                own, own_totals = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                    query[queries], key[keys], value[keys], 0.0, is_causal, scale=scale
                )
                so_far, totals_so_far = output[queries], totals[queries]
                if is_first:
                    so_far.copy_(own)
                    totals_so_far.copy_(own_totals)
                else:
                    so_far.lerp_(own, (own_totals - totals_so_far).sigmoid_()[..., None])
                    torch.logaddexp(totals_so_far, own_totals, out=totals_so_far)

        side_by_side(attend, tasks, query.device)
        result = output.to(inputs[0].dtype)
        context.save_for_backward(*inputs, result, totals)
        context.tasks, context.scale = tasks, scale
        return result

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        dtype, gradient = gradient.dtype, gradient.float()
        query, key, value, output, totals = (each.float() for each in context.saved_tensors)
        query_sum, key_sum, value_sum = _by_token(query), _by_token(key), _by_token(value)

        def differentiate(tiles: list[Tile]) -> list[tuple[torch.Tensor, torch.Tensor]]:
            """Returns what is still to be added to other rows' gradients."""
            owed = []
            for queries, keys, is_causal, is_first in tiles:
                of_query, of_key, of_value = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
                    *(gradient[queries], query[queries], key[keys], value[keys], output[queries], totals[queries]),
                    *(0.0, is_causal),
                    scale=context.scale,
                )
                (query_sum[queries].copy_ if is_first else query_sum[queries].add_)(of_query)
                for total, part in ((key_sum[keys], of_key), (value_sum[keys], of_value)):
                    if is_causal:
                        total.copy_(part)
                    else:
                        owed.append((total, part))
            return owed

        for owed in side_by_side(differentiate, context.tasks, query.device):
            for total, part in owed:
                total.add_(part)
        return query_sum.to(dtype), key_sum.to(dtype), value_sum.to(dtype), None, None
