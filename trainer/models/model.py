"""A model in memory: the transformers module that owns the weights, and our network that computes with them."""

from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch

from trainer.models.decoder import Decoder
from trainer.models.families.registry import family_of
from trainer.models.family import TextFamily
from trainer.models.networks import Network, Policy, Scorer
from trainer.models.vision_encoder import ImageEncoder

AnyNetwork = TypeVar("AnyNetwork", bound=Network, covariant=True)


@dataclass(frozen=True)
class Model(Generic[AnyNetwork]):
    module: Any
    network: AnyNetwork

    @property
    def has_adapters(self) -> bool:
        return hasattr(self.module, "peft_config")

    def trained_parameter_names(self) -> dict[torch.nn.Parameter, str]:
        """Returns each trained parameter's name in transformers. Checkpoints store these, so they must not change."""
        names = {parameter: name for name, parameter in self.module.named_parameters()}
        if isinstance(self.network, Scorer):
            names[self.network.head.weight] = "score_head.weight"
        return {parameter: names[parameter] for parameter in self.network.parameters() if parameter.requires_grad}


def as_scorer(module: Any, head_weight: torch.Tensor, offset: float = 0.0) -> Model[Scorer]:
    return Model(module, Scorer(*_body(module), head_weight, offset))


def as_policy(module: Any) -> Model[Policy]:
    return Model(module, Policy(*_body(module), module.get_output_embeddings()))


def _body(module: Any) -> tuple[Decoder, ImageEncoder | None]:
    family = family_of(module.config.model_type, "the model")
    if isinstance(family, TextFamily):
        return family.decoder(module.base_model), None
    language = family_of(module.config.text_config.model_type, "the language model")
    assert isinstance(language, TextFamily)
    return language.decoder(family.language_model(module)), family.image_encoder(module)
