"""The Lagrange multiplier that keeps the mean cost under its limit."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

from core.recipe.rl_sections import CostSection

MAX_EXPONENT = 700


@dataclass
class Multiplier:
    settings: CostSection
    value: float
    window: list[float] = field(default_factory=list)
    """The latest costs, if `cost.window` is set."""

    def update(self, step: int, costs: Sequence[float]) -> None:
        """Takes the costs of the step's global batch."""
        settings = self.settings
        if settings.window:
            costs = self.window = [*self.window, *costs][-settings.window :]
        if step <= settings.delay or not costs:
            return
        change = settings.lambda_lr * (fmean(costs) - settings.limit)
        if settings.rule == "additive":
            moved = max(0.0, self.value + change)
        else:
            moved = self.value * math.exp(min(change * self.value, MAX_EXPONENT))
        self.value = min(moved, settings.lambda_max)
