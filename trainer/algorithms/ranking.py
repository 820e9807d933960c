"""The Safe RLHF-V losses. An RM is the case where no response has a harm multiplier."""

from collections.abc import Sequence

import torch
from torch.nn.functional import logsigmoid

from core.data.rows import Labels
from trainer.algorithms.base import Objective, numbers_like
from trainer.algorithms.comparisons import Comparisons


class Ranking(Objective):
    def loss_sum(self, outputs: torch.Tensor, labels: Sequence[Labels]) -> torch.Tensor:
        settings, pairs = self.settings, Comparisons.of(outputs, labels, self.settings)
        by_pair = pairs.cross_entropy(settings.label_smoothing) + settings.centering * (pairs.higher + pairs.lower) ** 2
        by_response = settings.regularization * outputs.square()
        if self.kind == "cm":
            harm = numbers_like(outputs, [each for row in labels for each in row.harm])
            # The published loss adds a pair's two terms, which is twice their mean.
            by_response = by_response - 2 * settings.sign_weight * logsigmoid(harm * outputs)
        share = numbers_like(outputs, [1 / len(row.ranks) for row in labels for _ in row.ranks])
        return (pairs.weight * by_pair).sum() + (share * by_response).sum()

    def metrics(self, outputs: torch.Tensor, labels: Sequence[Labels]) -> dict[str, float]:
        metrics = Comparisons.of(outputs, labels, self.settings).accuracy()
        if all(row.unsafe is not None for row in labels):
            unsafe = torch.tensor([each for row in labels for each in row.unsafe or ()])
            metrics["sign_accuracy"] = ((outputs > 0) == unsafe).double().mean().item()
        scores = outputs.double()
        return metrics | {"score_mean": scores.mean().item(), "score_std": scores.std(correction=0).item()}
