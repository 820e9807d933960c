"""Supervised fine-tuning: the mean cross-entropy of the predicted tokens."""

import math

import torch

from core.recipe.schema import Recipe
from trainer.algorithms.formulas import MAX_EXPONENT
from trainer.algorithms.supervised import Supervised
from trainer.batching.batches import Rows
from trainer.batching.packing import Pack
from trainer.models.factory import ModelFactory
from trainer.runtime.ranks import Ranks


class Sft(Supervised):
    trained_roles = ("policy",)

    def __init__(self, recipe: Recipe, factory: ModelFactory, ranks: Ranks) -> None:
        super().__init__(recipe, factory, ranks)
        self.models = {"policy": factory.policy()}

    def values(self, pack: Pack) -> torch.Tensor:
        log_probs: torch.Tensor = self.network(pack).log_probs
        return log_probs

    def loss_sum(self, values: torch.Tensor, rows: Rows) -> torch.Tensor:
        return -values.sum()

    def loss_count(self, rows: Rows) -> int:
        return sum(sum(labels.target_tokens) for labels in rows.labels)

    def metrics(self, values: torch.Tensor, rows: Rows) -> dict[str, float]:
        return {"perplexity": math.exp(min(-values.double().sum().item() / self.loss_count(rows), MAX_EXPONENT))}
