"""Builds models on the meta device from a config alone."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING, AutoConfig

from core.architectures.table import ARCHITECTURES, Architecture
from core.protocol.findings import Computation
from core.recipe.schema import Recipe
from trainer.models.factory import DTYPES, set_up_for_training
from trainer.models.networks import (
    AnyNetwork,
    Model,
    Policy,
    Scorer,
    as_encoder_scorer,
    as_policy,
    as_scorer,
    head_width,
)
from trainer.models.stacks.current import STACK
from trainer.rehearsal.memory import DEVICE
from trainer.runtime.ranks import Ranks


def weights_of(*modules: torch.nn.Module) -> list[torch.Tensor]:
    """Returns the parameters and buffers, the shards of any that are sharded, and the scales of quantized ones."""
    tensors = [each for module in modules for each in (*module.parameters(), *module.buffers())]
    shards = [each.ds_tensor for each in tensors if hasattr(each, "ds_tensor")]
    return [*tensors, *shards, *(each.quant_state.absmax for each in tensors if hasattr(each, "quant_state"))]


def config_of(saved: dict[str, Any]) -> Any:
    """Returns a new config each time, since building a model changes its own."""
    return AutoConfig.for_model(**copy.deepcopy(saved))


@dataclass(frozen=True)
class MetaModelFactory:
    """Implements `ModelFactory`."""

    config: Any
    recipe: Recipe
    computation: Computation
    sharded_over: Ranks | None = None

    def scorer(self) -> Model[Scorer]:
        config = self.config
        config.num_labels = 1
        if ARCHITECTURES.get(config.model_type, Architecture()).is_encoder:
            classifier = self._module(MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(config)])
            return self._set_up(as_encoder_scorer(classifier, None))
        model_class = None if STACK.vision_family(config) else STACK.classifier_class(config)
        module = self._module(model_class or STACK.language_model_class(config))
        return self._set_up(as_scorer(module, self.computation, torch.empty(1, head_width(module), device="meta")))

    def policy(self) -> Model[Policy]:
        return self._set_up(as_policy(self._module(STACK.language_model_class(self.config)), self.computation))

    def _module(self, model_class: Any) -> Any:
        return STACK.empty_model(model_class, self.config)

    def _set_up(self, model: Model[AnyNetwork]) -> Model[AnyNetwork]:
        for module in (model.module, model.network):
            module.to(DTYPES[self.recipe.train.precision])
        set_up_for_training(model, self.recipe, DEVICE, self.sharded_over)
        for parameter in model.network.parameters():
            if hasattr(parameter, "quant_state"):  # bitsandbytes does this itself on any other device
                parameter._quantize(DEVICE)  # type: ignore[attr-defined]
        return model
