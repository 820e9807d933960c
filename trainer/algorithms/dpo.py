"""DPO, its conservative and reference-free forms, and IPO."""

from collections.abc import Sequence

import torch

from core.data.rows import Labels
from core.data.schedule import Schedule
from core.recipe.schema import LossSection, Recipe
from trainer.algorithms.comparisons import Comparisons
from trainer.algorithms.reference import Reference, reference_for
from trainer.algorithms.supervised import Supervised
from trainer.batching.batches import Batches, Rows
from trainer.batching.packing import Pack
from trainer.models.factory import ModelFactory
from trainer.runtime.context import RankContext
from trainer.runtime.ranks import Ranks


def dpo_loss(rewards: torch.Tensor, labels: Sequence[Labels], settings: LossSection) -> torch.Tensor:
    """The loss summed over rows. A response's implicit reward is beta * (log policy - log reference)."""
    pairs = Comparisons.of(rewards, labels, settings)
    if settings.variant == "ipo":
        target = 0.5 * ~pairs.is_tie + pairs.margin
        return (pairs.weight * ((pairs.higher - pairs.lower - target) / settings.beta) ** 2).sum()
    return (pairs.weight * pairs.cross_entropy(settings.label_smoothing)).sum()


class DirectPreference(Supervised):
    """DPO with the base model as reference. Its log-probabilities are precomputed, so no second model is in memory."""

    trained_roles = ("policy",)
    has_dropout = False

    def __init__(self, recipe: Recipe, factory: ModelFactory, ranks: Ranks) -> None:
        super().__init__(recipe, factory, ranks)
        self.models = {"policy": factory.policy()}
        self.reference: Reference | None = None

    @property
    def evaluates_before_training(self) -> bool:
        """An untrained policy equals its reference, so it would tie on every pair."""
        return self.recipe.loss.reference_free

    def prepare(self, context: RankContext, schedule: Schedule, batches: Batches) -> bool:
        if self.recipe.loss.reference_free:
            return True
        self.reference = reference_for(self, context, schedule, batches)
        return self.reference is not None

    def values(self, pack: Pack) -> torch.Tensor:
        log_probs: torch.Tensor = self.network(pack).log_probs
        return log_probs

    def scores(self, values: torch.Tensor, rows: Rows) -> torch.Tensor:
        """Returns the implicit rewards."""
        if not self.recipe.loss.reference_free:
            assert self.reference is not None, "`prepare` comes first"
            values = values - self.reference.log_probs(rows, like=values)
        return self.recipe.loss.beta * values

    def loss_sum(self, values: torch.Tensor, rows: Rows) -> torch.Tensor:
        return dpo_loss(self.scores(values, rows), rows.labels, self.recipe.loss)

    def metrics(self, values: torch.Tensor, rows: Rows) -> dict[str, float]:
        pairs = Comparisons.of(self.scores(values.double(), rows), rows.labels, self.recipe.loss)
        chosen, rejected = pairs.higher.mean().item(), pairs.lower.mean().item()
        rewards = {"reward_chosen": chosen, "reward_rejected": rejected, "reward_margin": chosen - rejected}
        return pairs.accuracy() | rewards
