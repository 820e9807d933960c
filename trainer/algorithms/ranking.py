"""Reward and cost models, with the losses of Safe RLHF-V."""

from collections.abc import Mapping, Sequence

import torch
from pydantic import JsonValue, TypeAdapter
from torch.nn.functional import logsigmoid

from core.recipe.schema import LossSection, Recipe
from core.rows.sample import Labels
from core.stored.evidence import ErrorRates
from trainer.algorithms.supervised import Comparisons, Supervised, by_row, tensor_like
from trainer.batching.batches import Rows
from trainer.batching.packing import Pack
from trainer.models.factory import ModelFactory
from trainer.models.networks import Network, Scorer
from trainer.runtime.ranks import Ranks

BIAS = "bias"


def restore_bias(network: Network, state: Mapping[str, JsonValue]) -> None:
    """A head's bias is not trained, so a checkpoint has it in its state and not among its weights."""
    if isinstance(network, Scorer):
        network.offset = TypeAdapter(float).validate_python(state.get(BIAS, 0.0))


def ranking_loss(scores: torch.Tensor, labels: Sequence[Labels], settings: LossSection, has_sign: bool) -> torch.Tensor:
    """The loss summed over rows. With `has_sign`, harmful responses are also pushed above 0, and safe ones below."""
    pairs = Comparisons.of(scores, labels, settings)
    by_pair = pairs.cross_entropy(settings.label_smoothing) + settings.centering * (pairs.higher + pairs.lower) ** 2
    by_response = settings.regularization * scores.square()
    if has_sign:
        harm = tensor_like(scores, [each for row in labels for each in row.harm])
        # The published loss adds a pair's two terms, which is twice their mean.
        by_response = by_response - 2 * settings.sign_weight * logsigmoid(harm * scores)
    response_weight = tensor_like(scores, [1 / len(row.ranks) for row in labels for _ in row.ranks])
    return (pairs.weight * by_pair).sum() + (response_weight * by_response).sum()


def ranking_metrics(scores: torch.Tensor, labels: Sequence[Labels], settings: LossSection) -> dict[str, float]:
    metrics = Comparisons.of(scores, labels, settings).accuracy()
    if all(row.unsafe is not None for row in labels):
        unsafe = torch.tensor([each for row in labels for each in row.unsafe or ()])
        metrics["sign_accuracy"] = ((scores > 0) == unsafe).double().mean().item()
    scores = scores.double()
    return metrics | {"score_mean": scores.mean().item(), "score_std": scores.std(correction=0).item()}


class RewardModeling(Supervised):
    trained_roles = ("scorer",)
    has_sign = False

    def __init__(self, recipe: Recipe, factory: ModelFactory, ranks: Ranks) -> None:
        super().__init__(recipe, factory, ranks)
        self.models = {"scorer": factory.scorer()}

    def state_dict(self) -> dict[str, JsonValue]:
        return {BIAS: bias} if (bias := self.models["scorer"].bias) else {}

    def load_state_dict(self, state: Mapping[str, JsonValue]) -> None:
        restore_bias(self.network, state)

    def values(self, pack: Pack) -> torch.Tensor:
        scores: torch.Tensor = self.network(pack).scores
        return scores

    def loss_sum(self, values: torch.Tensor, rows: Rows) -> torch.Tensor:
        return ranking_loss(values, rows.labels, self.recipe.loss, self.has_sign)

    def metrics(self, values: torch.Tensor, rows: Rows) -> dict[str, float]:
        return ranking_metrics(values, rows.labels, self.recipe.loss)


class CostModeling(RewardModeling):
    has_sign = True

    def held_out_metrics(self, values: torch.Tensor, rows: Rows) -> dict[str, float]:
        costs = by_row(rows, values).values()
        labelled = [
            list(zip(row.unsafe, own, strict=True)) for row, own in zip(rows.labels, costs, strict=True) if row.unsafe
        ]
        return super().held_out_metrics(values, rows) | ErrorRates.measure(labelled).model_dump()
