"""PPO, with a critic for the reward, as in Safe RLHF-V, and one for each cost."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from core.recipe.rl_sections import Part
from core.recipe.schema import Recipe
from trainer.algorithms.algorithm import Optimizer
from trainer.algorithms.formulas import (
    VARIANCE_FLOOR,
    clipped_loss,
    gae,
    is_clipped,
    token_signal,
    under_limits,
    value_loss,
)
from trainer.algorithms.reinforcement import Minibatch, Reinforcement
from trainer.algorithms.rl_factory import RlFactory
from trainer.algorithms.rollout import Pass, Rollout, like
from trainer.engine.parking import Parking
from trainer.models.factory import ModelFactory
from trainer.models.networks import Scorer
from trainer.runtime.ranks import Ranks


class Critic(NamedTuple):
    role: str
    """Its name among the trained models."""
    part: Part
    """Its cost. The critic of the summed reward has the first reward, which it may start from."""
    network: Scorer
    parking: Parking


class Ppo(Reinforcement):
    def __init__(self, recipe: Recipe, factory: ModelFactory, ranks: Ranks) -> None:
        super().__init__(recipe, factory, ranks)
        assert isinstance(factory, RlFactory)
        models, self._critics = dict(self.models), list[Critic]()
        for part in [self.parts[0], *self.costs]:
            role = f"{part.id if part.cost else 'reward'}_critic"
            models[role] = model = factory.critic(part)
            self._critics.append(Critic(role, part, model.network.eval(), factory.parking(model.network)))
        self.models, self.trained_roles = models, tuple(models)

    def loss_key(self, role: str) -> str:
        (part,) = (each.part for each in self._critics if each.role == role)
        return part.key.replace("cost", "cost_critic_loss", 1) if part.cost else "reward_critic_loss"

    def is_trained(self, rollout: Rollout) -> torch.Tensor:
        return rollout.is_trained * rollout.is_judged

    def recipe_for(self, role: str) -> Recipe:
        return self.recipe if role == "policy" else self.recipe.for_critics()

    def add_advantages(self, rollout: Rollout, passes: Sequence[Pass]) -> None:
        by_critic = []
        for critic in self._critics:
            scores = rollout.costs(critic.part) if critic.part.cost else rollout.rewards()
            with critic.parking.on_device():
                by_critic.append(self._advantages_of(critic, scores, passes))
        for each, reward, *costs in zip(passes, *by_critic, strict=True):
            each.by_token["advantages"] = under_limits(reward, costs, self.lambdas)
        if self.recipe.rl.whiten:
            self._whiten(rollout, passes)

    @torch.no_grad()
    def _advantages_of(self, critic: Critic, scores: torch.Tensor, passes: Sequence[Pass]) -> list[torch.Tensor]:
        """Returns each pass's advantages, and records the critic's old values and its targets."""
        settings, role, found = self.recipe.rl, critic.role, []
        kl_weight = self.recipe.loss.kl * (1 if critic.part.cost else -1)
        for each in passes:
            values = critic.network.values(each.pack.to(self.ranks.device)).cpu().double()
            kl_terms = (kl_weight * each.token_kl()).split(each.lengths)
            responses = zip(kl_terms, scores[each.places].tolist(), values.split(each.lengths), strict=True)
            advantages = torch.cat(
                [gae(token_signal(kl, score, settings.score_clip), own, settings) for kl, score, own in responses]
            )
            each.by_token.update({f"{role}_values": values, f"{role}_returns": advantages + values})
            found.append(advantages)
            self.ranks.heartbeat.work()
        return found

    def _whiten(self, rollout: Rollout, passes: Sequence[Pass]) -> None:
        """Uses the trained tokens of the global batch, so that the result does not depend on the number of ranks."""
        moments, is_trained = torch.zeros(3, dtype=torch.float64), self.is_trained(rollout)
        for each in passes:
            counted = each.by_token["advantages"][each.spread(is_trained).bool()]
            moments += torch.tensor([len(counted), counted.sum(), counted.square().sum()], dtype=torch.float64)
        count, total, squares = self.ranks.sum(moments).tolist()
        mean = total / max(count, 1)
        deviation = math.sqrt(max(0.0, squares / max(count, 1) - mean**2) + VARIANCE_FLOOR)
        for each in passes:
            each.by_token["advantages"] = (each.by_token["advantages"] - mean) / deviation

    def policy_loss(self, each: Pass, log_probs: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        old, advantages = (like(log_probs, each.by_token[name]) for name in ("old", "advantages"))
        return like(old, each.spread(weights)) @ clipped_loss(log_probs - old, advantages, *self.clips)

    def clipped_tokens(self, each: Pass, log_ratio: torch.Tensor) -> torch.Tensor:
        return is_clipped(log_ratio, each.by_token["advantages"], *self.clips)

    def critic_loss(self, role: str, each: Pass, values: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        old, returns = (like(values, each.by_token[f"{role}_{name}"]) for name in ("values", "returns"))
        return like(old, each.spread(weights)) @ value_loss(values, old, returns, self.recipe.rl.value_clip)

    def update_critics(self, minibatches: Sequence[Minibatch], optimizers: Mapping[str, Optimizer]) -> None:
        for role, _, critic, parking in self._critics:
            optimizer = optimizers[role]
            with parking.on_device():
                for minibatch in minibatches:
                    for each in minibatch.passes:
                        values = critic.values(each.pack.to(self.ranks.device))
                        loss = self.critic_loss(role, each, values, minibatch.weights) if each.lengths else values.sum()
                        optimizer.backward(loss)
                    optimizer.update()
