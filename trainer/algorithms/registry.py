"""Maps each kind of training to its algorithm."""

from core.recipe.schema import Kind
from trainer.algorithms.algorithm import Algorithm
from trainer.algorithms.dpo import DirectPreference
from trainer.algorithms.grpo import GroupRelative
from trainer.algorithms.ppo import Proximal
from trainer.algorithms.ranking import CostModeling, RewardModeling
from trainer.algorithms.sft import FineTuning

ALGORITHMS: dict[Kind, type[Algorithm]] = {
    "rm": RewardModeling,
    "cm": CostModeling,
    "sft": FineTuning,
    "dpo": DirectPreference,
    "grpo": GroupRelative,
    "ppo": Proximal,
}
