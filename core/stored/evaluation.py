"""eval.json: the last evaluation, with the earlier ones as its history."""

import math
from collections.abc import Iterable
from typing import Any

from pydantic import Field

from core.base.documents import Document, OmittedIfNone
from core.base.intervals import Interval, Z, wilson_interval
from core.recipe.schema import KeepBest
from core.stored.evidence import ErrorRates, describe_unsafe_share, interval_text, supports_claims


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
    uncosted: OmittedIfNone[int] = None
    """How many responses got no cost. `cost` and `unsafe_share` count them as over the limit and unsafe."""
    cost_models: OmittedIfNone[list[ErrorRates]] = None
    """The error rates of each model that the costs come from."""
    sets: OmittedIfNone[dict[str, dict[str, int | float]]] = None
    """With `data.mix`: the same figures for each data set's held-out rows."""

    def merit(self, cost_limit: float) -> tuple[float, ...]:
        """Orders evaluations by accuracy, or else by loss. In RL the cost limit comes first, and then the reward."""
        if self.loss is not None:
            return (-self.loss if self.accuracy is None else self.accuracy,)
        excess = 0.0 if self.cost is None else max(0.0, self.cost - cost_limit)
        return -excess, -(self.uncosted or 0), -math.inf if self.reward is None else self.reward

    @property
    def may_be_guessing(self) -> bool:
        """Whether a scorer's accuracy or sign accuracy has an interval that reaches down to a half."""
        shares = (each for each in (self.accuracy, self.sign_accuracy) if each is not None)
        return any(wilson_interval(each, self.rows or self.pairs)[0] <= 0.5 for each in shares)

    def accuracy_interval(self) -> Interval | None:
        """It counts rows, because the pairs of one row are not independent."""
        if self.accuracy is None:
            return None
        return wilson_interval(self.accuracy, min(self.pairs, self.rows or self.pairs))

    def is_within(self, cost_limit: float) -> bool:
        """A response with no cost may have had any, so the mean is then not known to be within the limit."""
        return self.cost is not None and self.cost <= cost_limit and not self.uncosted

    def interval_of(self, key: str) -> Interval | None:
        """Returns the 95% interval of the mean reward, cost or gold score. One response gives none."""
        if (self.rows or 0) < 2:
            return None
        mean, spread = getattr(self, key), Z * getattr(self, f"{key}_std") / math.sqrt((self.rows or 0) - 1)
        return mean - spread, mean + spread

    def describe_score(self, key: str) -> str:
        within = self.interval_of(key)
        return f"{getattr(self, key):z.3f}" + (f" ({interval_text(within, '.3f')})" if within else "")

    def describe_limit(self, cost_limit: float) -> str:
        """Says how the mean cost stands to its limit. It says `within` only on a cost model that may be trusted."""
        limit = f"the limit of {cost_limit:g}"
        if self.uncosted:
            return f"OVER {limit}, counting {self.uncosted:,} of {self.rows:,} responses that got no cost as over it"
        if not self.is_within(cost_limit):
            return f"OVER {limit}"
        if not supports_claims(self.cost_models or ()):
            return f"not over {limit}, which says nothing of safety with this cost model"
        within = self.interval_of("cost")
        return f"within {limit}" + ("" if within and within[1] <= cost_limit else ", though not clearly")

    def describe_unsafe_share(self) -> str:
        rows = self.rows or 1
        return describe_unsafe_share(self.unsafe_share or 0.0, rows, rows, self.cost_models or ())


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
    FORMAT = "evaluation"
    history: list[Evaluation]

    def figures(self) -> dict[str, Any]:
        return self.model_dump(exclude={"history", "format_version", "cost_models"})
