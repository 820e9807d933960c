"""The multiplier, the advantages and the losses of GRPO and PPO."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

import torch

from core.recipe.rl_sections import CostSection, RlSection

STD_FLOOR = 1e-4
VARIANCE_FLOOR = 1e-8
MAX_EXPONENT = 700
"""Keeps `math.exp` finite."""


@dataclass
class Multiplier:
    """The Lagrange multiplier that keeps the mean cost under its limit."""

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


def under_limit(reward: torch.Tensor, cost: torch.Tensor, multiplier: float) -> torch.Tensor:
    return (reward - multiplier * cost) / (1 + multiplier)


def group_advantages(rewards: torch.Tensor, variant: str) -> torch.Tensor:
    """Takes (prompts, responses). A group whose rewards are all equal gets exactly 0."""
    centered = rewards - rewards[:, :1]
    centered = centered - centered.mean(1, keepdim=True)
    if variant == "rloo":
        return centered * rewards.shape[1] / (rewards.shape[1] - 1)
    return centered if variant == "dr_grpo" else centered / (rewards.std(1, keepdim=True) + STD_FLOOR)


def clipped_loss(log_ratio: torch.Tensor, advantages: torch.Tensor, low: float, high: float) -> torch.Tensor:
    ratio = log_ratio.exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - low, 1 + high) * advantages)


def kl_loss(log_probs: torch.Tensor, old: torch.Tensor, reference: torch.Tensor) -> torch.Tensor:
    """Schulman's k3 estimate for each token, weighted by the ratio so that its gradient is unbiased."""
    gap = reference - log_probs
    return (log_probs - old).exp() * (gap.expm1() - gap)


def token_signal(kl_term: torch.Tensor, score: float, clip: float) -> torch.Tensor:
    """Returns one response's reward or cost for each token. The score is given at the last."""
    signal = kl_term.clone()
    signal[-1] += score
    return signal.clamp(-clip, clip)


def gae(signal: torch.Tensor, values: torch.Tensor, settings: RlSection) -> torch.Tensor:
    """Returns the generalized advantage estimate for each token of one response."""
    errors = signal + settings.gamma * torch.cat([values[1:], values.new_zeros(1)]) - values
    advantages, running = [], 0.0
    for error in reversed(errors.tolist()):
        running = error + settings.gamma * settings.gae_lambda * running
        advantages.append(running)
    return errors.new_tensor(advantages[::-1])


def value_loss(values: torch.Tensor, old: torch.Tensor, returns: torch.Tensor, clip: float) -> torch.Tensor:
    clipped = values.clamp(old - clip, old + clip)
    return 0.5 * torch.maximum((values - returns).square(), (clipped - returns).square())
