"""The pairwise comparisons within rows. A pair has one, and a ranked group has one for every two responses."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.nn.functional import logsigmoid

from core.data.rows import Labels
from core.recipe.schema import LossSection
from trainer.algorithms.sequence_values import tensor_like


@dataclass(frozen=True)
class Comparisons:
    """The pairwise comparisons of a batch. Each tensor has the shape (comparisons,)."""

    higher: torch.Tensor
    lower: torch.Tensor
    weight: torch.Tensor
    """The weights of a row add up to 1, so that a large group counts no more than a pair."""
    is_tie: torch.Tensor
    margin: torch.Tensor

    @classmethod
    def of(cls, values: torch.Tensor, labels: Sequence[Labels], settings: LossSection) -> "Comparisons":
        found: list[tuple[int, int, float, bool, float]] = []
        start = 0
        for row in labels:
            pairs = row.comparisons(with_ties=settings.ties == "train")
            margin = settings.margin + settings.margin_scale * row.margin
            for high, low in pairs:
                is_tie = row.ranks[high] == row.ranks[low]
                found.append((start + high, start + low, 1 / len(pairs), is_tie, 0.0 if is_tie else margin))
            start += len(row.ranks)
        types = (torch.long, torch.long, None, torch.bool, None)
        high_at, low_at, *rest = (
            tensor_like(values, [each[i] for each in found], dtype) for i, dtype in enumerate(types)
        )
        return cls(values.index_select(0, high_at), values.index_select(0, low_at), *rest)

    def cross_entropy(self, label_smoothing: float) -> torch.Tensor:
        """The Bradley-Terry loss of each comparison. A tie has a target probability of one half."""
        gap = self.higher - self.lower - self.margin
        flip_chance = torch.full_like(gap, label_smoothing).masked_fill(self.is_tie, 0.5)
        return -(1 - flip_chance) * logsigmoid(gap) - flip_chance * logsigmoid(-gap)

    def accuracy(self) -> dict[str, float]:
        is_right = (self.higher > self.lower)[~self.is_tie]
        return {"accuracy": is_right.double().mean().item()} if len(is_right) else {}
