"""Which objective a kind trains by."""

from core.recipe.schema import Kind, LossSection
from trainer.algorithms.base import Objective
from trainer.algorithms.dpo import DirectPreference
from trainer.algorithms.ranking import Ranking
from trainer.algorithms.sft import Likelihood


def objective_of(kind: Kind, settings: LossSection) -> Objective:
    if kind == "sft":
        return Likelihood(kind, settings)
    return DirectPreference(kind, settings) if kind == "dpo" else Ranking(kind, settings)
