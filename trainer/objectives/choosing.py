"""Which objective a kind trains by."""

from trainer.objectives.direct_preference import DirectPreference
from trainer.objectives.interface import Objective
from trainer.objectives.likelihood import Likelihood
from trainer.objectives.ranking import Ranking
from trainer.recipe.schema import Kind, LossSection


def objective_of(kind: Kind, settings: LossSection) -> Objective:
    if kind == "sft":
        return Likelihood(kind, settings)
    return DirectPreference(kind, settings) if kind == "dpo" else Ranking(kind, settings)
