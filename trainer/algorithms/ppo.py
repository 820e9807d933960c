"""PPO, with a critic for the reward and another for the cost, as in Safe RLHF-V."""

import math
from collections.abc import Mapping, Sequence

import torch

from core.recipe.rl_sections import Role
from core.recipe.schema import Recipe
from trainer.algorithms.algorithm import Optimizer
from trainer.algorithms.formulas import VARIANCE_FLOOR, clipped_loss, gae, token_signal, under_limit, value_loss
from trainer.algorithms.reinforcement import Minibatch, Reinforcement
from trainer.algorithms.rl_factory import RlFactory
from trainer.algorithms.rollout import Pass, Rollout, like
from trainer.engine.parking import Parking
from trainer.models.factory import ModelFactory
from trainer.runtime.ranks import Ranks


class Ppo(Reinforcement):
    def __init__(self, recipe: Recipe, factory: ModelFactory, ranks: Ranks) -> None:
        super().__init__(recipe, factory, ranks)
        assert isinstance(factory, RlFactory)
        models, self._parkings = dict(self.models), dict[Role, Parking]()
        self._critics = {}
        for role in self.roles:
            models[f"{role}_critic"] = critic = factory.critic(role)
            self._critics[role] = critic.network.eval()
            self._parkings[role] = factory.parking(critic.network)
        self.models, self.trained_roles = models, tuple(models)

    def recipe_for(self, role: str) -> Recipe:
        return self.recipe if role == "policy" else self.recipe.for_critics()

    def add_advantages(self, rollout: Rollout, passes: Sequence[Pass], optimizers: Mapping[str, Optimizer]) -> None:
        by_role = {}
        for role in self.roles:
            with self._parkings[role].on_device(), optimizers[f"{role}_critic"].whole_weights():
                by_role[role] = self._advantages_of(role, rollout.signal(role), passes)
        for index, each in enumerate(passes):
            advantages = by_role["reward"][index]
            if self.has_cost:
                advantages = under_limit(advantages, by_role["cost"][index], self.multiplier.value)
            each.by_token["advantages"] = advantages
        if self.recipe.rl.whiten:
            self._whiten(rollout, passes)

    @torch.no_grad()
    def _advantages_of(self, role: Role, scores: torch.Tensor, passes: Sequence[Pass]) -> list[torch.Tensor]:
        """Returns each pass's advantages, and records the critic's old values and its targets."""
        settings, found = self.recipe.rl, []
        kl_weight = self.recipe.loss.kl * (1 if role == "cost" else -1)
        for each in passes:
            values = self._critics[role].values(each.pack.to(self.ranks.device)).cpu().double()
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
        moments, is_trained = torch.zeros(3, dtype=torch.float64), rollout.is_trained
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

    def critic_loss(self, role: Role, each: Pass, values: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        old, returns = (like(values, each.by_token[f"{role}_{name}"]) for name in ("values", "returns"))
        return like(old, each.spread(weights)) @ value_loss(values, old, returns, self.recipe.rl.value_clip)

    def update_critics(self, minibatches: Sequence[Minibatch], optimizers: Mapping[str, Optimizer]) -> None:
        for role, critic in self._critics.items():
            optimizer = optimizers[f"{role}_critic"]
            with self._parkings[role].on_device():
                for minibatch in minibatches:
                    for each in minibatch.passes:
                        values = critic.values(each.pack.to(self.ranks.device))
                        loss = self.critic_loss(role, each, values, minibatch.weights) if each.lengths else values.sum()
                        optimizer.backward(loss)
                    optimizer.update()
