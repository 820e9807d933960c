"""The Safe RLHF-V losses. An RM is the case where no response has a harm multiplier."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.nn.functional import logsigmoid

from trainer.data.pairs import Labels
from trainer.recipe.schema import Kind, LossSection


@dataclass(frozen=True)
class Ranking:
    kind: Kind
    settings: LossSection

    def count(self, labels: Sequence[Labels]) -> int:
        """What the loss is averaged over. It is known before any forward pass."""
        return len(labels)

    def loss_sum(self, scores: torch.Tensor, labels: Sequence[Labels]) -> torch.Tensor:
        """`scores` holds each pair's higher and lower score in turn."""
        pairs = scores.view(len(labels), 2)
        higher, lower = pairs.unbind(1)
        losses = -logsigmoid(higher - lower) + self.settings.regularization * pairs.square().mean(1)
        if self.kind == "cm":
            harm = pairs.new_tensor([each.harm for each in labels]).view_as(pairs)
            losses = losses - self.settings.sign_weight * logsigmoid(harm * pairs).sum(1)
        return losses.sum()

    def metrics(self, scores: torch.Tensor, labels: Sequence[Labels]) -> dict[str, float]:
        pairs = scores.view(len(labels), 2)
        metrics = {
            "accuracy": (pairs[:, 0] > pairs[:, 1]).double().mean().item(),
            "loss": self.loss_sum(scores.double(), labels).item() / self.count(labels),
        }
        if all(each.unsafe is not None for each in labels):
            unsafe = torch.tensor([each.unsafe for each in labels])
            metrics["sign_accuracy"] = ((pairs > 0) == unsafe).double().mean().item()
        return metrics
