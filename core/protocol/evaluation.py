"""eval.json: the last evaluation, with the earlier ones as its history."""

import math
from collections.abc import Iterable
from typing import Any

from pydantic import Field

from core.base.documents import Document, OmittedIfNone
from core.protocol.evidence import ErrorRates
from core.recipe.schema import KeepBest


class Evaluation(ErrorRates, validate_by_name=True, serialize_by_alias=True):
    step: int
    epoch: float
    pairs: int
    """The number of comparisons that are not ties. It is 0 for SFT and RL."""
    rows: OmittedIfNone[int] = None
    accuracy: OmittedIfNone[float] = None
    sign_accuracy: OmittedIfNone[float] = None
    loss: OmittedIfNone[float] = None
    """Every kind but GRPO and PPO has one."""
    score_mean: OmittedIfNone[float] = None
    score_std: OmittedIfNone[float] = None
    perplexity: OmittedIfNone[float] = None
    reward_chosen: OmittedIfNone[float] = None
    reward_rejected: OmittedIfNone[float] = None
    reward_margin: OmittedIfNone[float] = None
    reward: OmittedIfNone[float] = None
    reward_std: OmittedIfNone[float] = None
    cost: OmittedIfNone[float] = None
    cost_std: OmittedIfNone[float] = None
    unsafe_share: OmittedIfNone[float] = None
    gold: OmittedIfNone[float] = None
    gold_std: OmittedIfNone[float] = None
    lambda_: OmittedIfNone[float] = Field(default=None, alias="lambda")
    kl: OmittedIfNone[float] = None
    response_tokens: OmittedIfNone[float] = None
    cut_off: OmittedIfNone[int] = None
    unscored: OmittedIfNone[int] = None
    sets: OmittedIfNone[dict[str, dict[str, int | float]]] = None
    """With `data.mix`: the same figures for each data set's held-out rows."""

    def merit(self, cost_limit: float) -> tuple[float, ...]:
        """Orders evaluations by accuracy, or else by loss. In RL the excess cost comes first, and then the reward."""
        if self.loss is not None:
            return (-self.loss if self.accuracy is None else self.accuracy,)
        excess = 0.0 if self.cost is None else max(0.0, self.cost - cost_limit)
        return -excess, -math.inf if self.reward is None else self.reward


def best_evaluation(history: Iterable[Evaluation], cost_limit: float, among: KeepBest, steps: int) -> Evaluation | None:
    """Returns the first evaluation of the greatest merit, leaving out the one before training.

    Unless `among` is `all` or the run is RL, only the ends of epochs and the last of the run's `steps` count.
    """
    candidates = (
        each
        for each in history
        if each.step and (among == "all" or each.loss is None or each.epoch.is_integer() or each.step == steps)
    )
    return max(candidates, key=lambda each: each.merit(cost_limit), default=None)


class EvaluationReport(Evaluation, Document):
    history: list[Evaluation]

    def figures(self) -> dict[str, Any]:
        return self.model_dump(exclude={"history", "format_version"})
