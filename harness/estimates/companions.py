"""The sizes of the scorers and critics of an RL run. Finding them reads no weights."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

from core.architectures.scorer_layouts import backbone_config
from core.protocol.inspection import ModelFacts
from core.recipe.rl_sections import Role
from core.recipe.schema import Kind, LoraSection, Recipe
from harness.estimates.needs import Companions

Config = dict[str, Any]
Inspect = Callable[[Kind, Recipe, Config], ModelFacts]


@dataclass(frozen=True)
class RlModels:
    kind: Kind
    recipe: Recipe
    policy: Config
    scorers: dict[Role, list[tuple[str, Config]]]
    """Each member's name and config."""

    @property
    def configs(self) -> dict[str, Config]:
        members = {name: backbone_config(config) for each in self.scorers.values() for name, config in each}
        return members | {self.recipe.model.source: self.policy}

    def scorer_facts(self, inspect: Inspect) -> dict[Role, list[ModelFacts]]:
        # Asking for quantized layers makes the shape count them. With no rank there are no adapters.
        lora = LoraSection(quantize="nf4" if self.recipe.rl.scorer_bits else None)
        recipe = self.recipe.model_copy(update={"lora": lora})
        return {
            role: [inspect("rm", _named(recipe, name), backbone_config(config)) for name, config in members]
            for role, members in self.scorers.items()
        }

    def critic_bases(self, new_critics: Collection[Role] | None = None) -> list[tuple[str, Config]]:
        """Until the tokenizers have been compared, a scorer of the policy's type is taken to read its tokens."""
        bases = []
        for role, ((name, config), *_) in self.scorers.items() if self.kind == "ppo" else ():
            is_new = (
                config.get("model_type") != self.policy.get("model_type")
                if new_critics is None
                else role in new_critics
            )
            if role != "gold":
                bases.append((self.recipe.model.source, self.policy) if is_new else (name, backbone_config(config)))
        return bases

    def critic_facts(self, inspect: Inspect, new_critics: Collection[Role] | None = None) -> list[ModelFacts]:
        recipe = self.recipe.for_critics()
        return [inspect("rm", _named(recipe, name), config) for name, config in self.critic_bases(new_critics)]

    def companions(self, inspect: Inspect, new_critics: Collection[Role] | None = None) -> Companions:
        scorers = tuple(facts.shape for members in self.scorer_facts(inspect).values() for facts in members)
        # Like a policy, and unlike a scorer, a critic runs its head on every token, from states in fp32.
        critics = tuple(
            replace(facts.shape, vocabulary=facts.shape.width) for facts in self.critic_facts(inspect, new_critics)
        )
        return Companions(scorers, critics)


def _named(recipe: Recipe, name: str) -> Recipe:
    return recipe.changed("model", source=name)
