"""Builds models on the meta device from a config alone."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoModel, AutoModelForCausalLM
from transformers.modeling_utils import no_init_weights

from core.recipe.schema import Recipe
from trainer.models.factory import DTYPES, set_up_for_training
from trainer.models.families.registry import family_of
from trainer.models.family import VisionFamily
from trainer.models.model import AnyNetwork, Model, as_policy, as_scorer
from trainer.models.networks import Policy, Scorer
from trainer.training.rehearsal.memory import DEVICE


@dataclass(frozen=True)
class MetaModelFactory:
    """Implements `ModelFactory`."""

    config: Any
    recipe: Recipe

    def scorer(self) -> Model[Scorer]:
        head = torch.empty(1, self.config.get_text_config().hidden_size, device="meta")
        return self._set_up(as_scorer(self._module(AutoModel), head))

    def policy(self) -> Model[Policy]:
        return self._set_up(as_policy(self._module(AutoModelForCausalLM)))

    def _module(self, text_class: Any) -> Any:
        family = family_of(self.config.model_type, self.recipe.model.source)
        build = family.model_class if isinstance(family, VisionFamily) else text_class.from_config
        with torch.device("meta"), no_init_weights():
            return build(self.config)

    def _set_up(self, model: Model[AnyNetwork]) -> Model[AnyNetwork]:
        model.module.tie_weights()
        for module in (model.module, model.network):
            module.to(DTYPES[self.recipe.train.precision])
        set_up_for_training(model, self.recipe, DEVICE)
        for parameter in model.network.parameters():
            if hasattr(parameter, "quant_state"):  # bitsandbytes does this itself on any other device
                parameter._quantize(DEVICE)  # type: ignore[attr-defined]
        return model
