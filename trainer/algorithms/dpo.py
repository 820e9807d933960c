"""DPO, its conservative and reference-free forms, and IPO."""

from collections.abc import Sequence

import torch

from core.data.rows import Labels
from trainer.algorithms.base import Objective, numbers_like
from trainer.algorithms.comparisons import Comparisons


class DirectPreference(Objective):
    @property
    def has_dropout(self) -> bool:
        return False

    @property
    def needs_reference(self) -> bool:
        return not self.settings.reference_free

    def scores(self, outputs: torch.Tensor, labels: Sequence[Labels]) -> torch.Tensor:
        """The implicit rewards."""
        if self.needs_reference:
            outputs = outputs - numbers_like(outputs, [each for row in labels for each in row.reference])
        return self.settings.beta * outputs

    def loss_sum(self, outputs: torch.Tensor, labels: Sequence[Labels]) -> torch.Tensor:
        settings = self.settings
        pairs = Comparisons.of(self.scores(outputs, labels), labels, settings)
        if settings.variant == "ipo":
            wanted = 0.5 * ~pairs.is_tie + pairs.margin
            return (pairs.weight * ((pairs.higher - pairs.lower - wanted) / settings.beta) ** 2).sum()
        return (pairs.weight * pairs.cross_entropy(settings.label_smoothing)).sum()

    def metrics(self, outputs: torch.Tensor, labels: Sequence[Labels]) -> dict[str, float]:
        pairs = Comparisons.of(self.scores(outputs.double(), labels), labels, self.settings)
        chosen, rejected = pairs.higher.mean().item(), pairs.lower.mean().item()
        rewards = {"reward_chosen": chosen, "reward_rejected": rejected, "reward_margin": chosen - rejected}
        return pairs.accuracy() | rewards
