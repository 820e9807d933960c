"""Gathers one value for each sequence of a batch from the ranks that computed them."""

from collections.abc import Sequence

import torch

from trainer.batching.batches import Rows
from trainer.runtime.ranks import Ranks


class SequenceValues:
    def __init__(self, rows: Rows, ranks: Ranks) -> None:
        self._sizes = _sizes(rows)
        self._own: dict[int, torch.Tensor] = {}
        self._ranks = ranks

    def add(self, rows: Rows, values: torch.Tensor) -> None:
        self._own.update(_split(rows, values.detach()))

    def gather(self) -> torch.Tensor:
        """Returns all the batch's values in row order, on the CPU. Every rank must call it."""
        zeros = torch.zeros(max(self._sizes.values()), device=self._ranks.device)
        return self._ranks.sum(torch.cat([self._own.get(row, zeros[:size]) for row, size in self._sizes.items()]))


def by_row(rows: Rows, values: torch.Tensor) -> dict[int, tuple[float, ...]]:
    return {row: tuple(own.tolist()) for row, own in _split(rows, values).items()}


def part_of(rows: Rows, values: torch.Tensor, chosen: Sequence[int]) -> tuple[torch.Tensor, Rows]:
    own, labels = _split(rows, values), dict(zip(rows.indices, rows.labels, strict=True))
    return torch.cat([own[row] for row in chosen]), Rows(rows.split, chosen, [labels[row] for row in chosen])


def tensor_like(other: torch.Tensor, values: Sequence[float], dtype: torch.dtype | None = None) -> torch.Tensor:
    """Returns the values as a tensor on `other`'s device. The copy does not wait for the forward pass to end."""
    return torch.tensor(values, dtype=dtype or other.dtype).to(other.device, non_blocking=True)


def _sizes(rows: Rows) -> dict[int, int]:
    return {row: len(labels.ranks) for row, labels in zip(rows.indices, rows.labels, strict=True)}


def _split(rows: Rows, values: torch.Tensor) -> dict[int, torch.Tensor]:
    return dict(zip(rows.indices, values.split(list(_sizes(rows).values())), strict=True))
