"""SFT: the cross-entropy of the predicted tokens."""

import math
from collections.abc import Sequence

import torch

from core.data.rows import Labels
from trainer.algorithms.base import Objective

LARGEST_EXPONENT = 700


class Likelihood(Objective):
    def count(self, labels: Sequence[Labels]) -> int:
        return sum(sum(row.target_tokens) for row in labels)

    def loss_sum(self, outputs: torch.Tensor, labels: Sequence[Labels]) -> torch.Tensor:
        return -outputs.sum()

    def metrics(self, outputs: torch.Tensor, labels: Sequence[Labels]) -> dict[str, float]:
        return {"perplexity": math.exp(min(-outputs.double().sum().item() / self.count(labels), LARGEST_EXPONENT))}
