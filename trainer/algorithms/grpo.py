"""GRPO, and its variants DAPO, Dr. GRPO and RLOO. A response's baseline is the other responses to its prompt."""

from collections.abc import Sequence

import torch

from trainer.algorithms.formulas import clipped_loss, group_advantages, is_clipped, kl_loss, under_limits
from trainer.algorithms.reinforcement import Reinforcement
from trainer.algorithms.rollout import Pass, Rollout, like


class Grpo(Reinforcement):
    _advantages: torch.Tensor
    """Those of the current rollout, as (prompts, responses)."""

    @property
    def needs_old_log_probs(self) -> bool:
        """RLOO puts the KL in the reward, and the others put it in the loss."""
        return self.recipe.rl.variant == "rloo" and self.recipe.loss.kl > 0

    def weights(self, is_trained: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        match self.recipe.rl.variant:
            case "dapo":
                return is_trained / (is_trained * lengths).sum().clamp(min=1)
            case "dr_grpo":
                return is_trained / (lengths.numel() * self.recipe.generation.max_new_tokens)
            case "rloo":
                return is_trained / lengths.numel()
        return super().weights(is_trained, lengths)

    def add_advantages(self, rollout: Rollout, passes: Sequence[Pass]) -> None:
        # Costs are combined raw. Scaling each by its own deviation would change the weight that its λ gives it.
        merits = under_limits(rollout.rewards(), list(map(rollout.costs, self.costs)), self.lambdas)
        if self.needs_old_log_probs:
            merits = merits - self.recipe.loss.kl * self.response_kl(rollout, passes)
        merits = merits.masked_fill(~rollout.is_judged, torch.nan)
        self._advantages = group_advantages(merits, self.recipe.rl.variant, self.recipe.reward.combine == "sum")

    def policy_loss(self, each: Pass, log_probs: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        old = like(log_probs, each.by_token["old"])
        if self.recipe.rl.variant == "rloo":  # one ratio for a whole response
            losses = clipped_loss(each.sums(log_probs - old), like(old, self._advantages[each.places]), *self.clips)
            return like(old, weights[each.places]) @ losses
        losses = clipped_loss(log_probs - old, like(old, each.spread(self._advantages)), *self.clips)
        if self.recipe.loss.kl:
            losses = losses + self.recipe.loss.kl * kl_loss(log_probs, old, like(old, each.by_token["reference"]))
        return like(old, each.spread(weights)) @ losses

    def clipped_tokens(self, each: Pass, log_ratio: torch.Tensor) -> torch.Tensor:
        if self.recipe.rl.variant == "rloo":
            log_ratio = each.sums(log_ratio).repeat_interleave(torch.tensor(each.lengths))
        return is_clipped(log_ratio, each.spread(self._advantages), *self.clips)
