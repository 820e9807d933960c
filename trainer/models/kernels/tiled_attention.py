"""Attention over a pack on the CPU, in tiles that leave out what is masked.

The CPU's flash kernel computes keys 512 at a time, masked or not, and takes a suffix only with a mask. So it is given a
tile: a few keys, and all the queries that see them. The tiles' outputs are merged by their log-sum-exps. Given the
merged ones, the kernel's backward pass returns exactly a tile's part of the gradients.
"""

from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from trainer.batching.packing import RowLengths

TILE_KEYS = 128


class Tile(NamedTuple):
    queries: slice
    keys: slice
    is_causal: bool
    """If so, the first query is the first key's token. If not, the keys are borrowed, and an earlier tile has them."""
    is_first: bool
    """Whether no earlier tile has these queries."""


def tiled_attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, rows: tuple[RowLengths, ...], scale: float | None
) -> torch.Tensor:
    # The kernel takes (1, heads, tokens, head size), with any strides but the last.
    inputs = (
        (each if each.stride(-1) == 1 else each.contiguous()).transpose(0, 1)[None] for each in (query, key, value)
    )
    output: torch.Tensor = _Tiled.apply(*inputs, tiles_of(rows), scale)  # type: ignore[no-untyped-call]
    return output.squeeze(0).transpose(0, 1)


@lru_cache(maxsize=4)
def tiles_of(rows: tuple[RowLengths, ...]) -> list[Tile]:
    tiles, start = list[Tile](), 0
    for row in rows:
        whole, end = slice(start, start + row.tokens), start + row.prefix
        tiles += _causal_tiles(start, end, whole.stop, is_first=True)
        for suffix in row.suffixes:
            tiles += _causal_tiles(end, end + suffix, end + suffix, is_first=not row.prefix)
            end += suffix
        tiles += [Tile(whole, slice(*span), False, False) for span in row.borrowed]
        start = end
    return tiles


def _causal_tiles(start: int, end: int, last_query: int, is_first: bool) -> Iterator[Tile]:
    count = max(1, round((end - start) / TILE_KEYS))
    for first, last in pairwise(start + (end - start) * index // count for index in range(count + 1)):
        if first < last:
            yield Tile(slice(first, last_query), slice(first, last), True, is_first and first == start)


def _by_token(like: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Allocates a tensor in which each token's heads lie together, as the linear layers want them."""
    return torch.empty(like.transpose(1, 2).shape, dtype=dtype or like.dtype, device=like.device).transpose(1, 2)


class _Tiled(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        tiles: list[Tile],
        scale: float | None,
    ) -> torch.Tensor:
        output, totals = _by_token(query, torch.float32), _by_token(query[..., 0], torch.float32)
        for queries, keys, is_causal, is_first in tiles:
            own, own_totals = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                query[:, :, queries], key[:, :, keys], value[:, :, keys], 0.0, is_causal, scale=scale
            )
            so_far, totals_so_far = output[:, :, queries], totals[:, :, queries]
            if is_first:
                so_far.copy_(own)
                totals_so_far.copy_(own_totals)
            else:
                so_far.lerp_(own.float(), (own_totals - totals_so_far).sigmoid_()[..., None])
                torch.logaddexp(totals_so_far, own_totals, out=totals_so_far)
        output = output.to(query.dtype)
        context.save_for_backward(query, key, value, output, totals)
        context.tiles, context.scale = tiles, scale
        return output

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        query, key, value, output, totals = context.saved_tensors
        sums = list(map(_by_token, (query, key, value)))
        for queries, keys, is_causal, is_first in context.tiles:
            parts = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
                *(gradient[:, :, queries], query[:, :, queries], key[:, :, keys], value[:, :, keys]),
                *(output[:, :, queries], totals[:, :, queries], 0.0, is_causal),
                scale=context.scale,
            )
            places = (queries, is_first), (keys, is_causal), (keys, is_causal)
            for total, part, (place, is_new) in zip(sums, parts, places, strict=True):
                (total[:, :, place].copy_ if is_new else total[:, :, place].add_)(part)
        return *sums, None, None
