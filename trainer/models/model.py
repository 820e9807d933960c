"""A model in memory: the transformers module that owns the weights, and our network that computes with them."""

from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import nn

from core.protocol.findings import Computation
from trainer.models.forward.encoders import EncoderBackbone, last_linear
from trainer.models.networks import CenteredHead, Network, Policy, Scorer
from trainer.models.stacks.current import STACK

AnyNetwork = TypeVar("AnyNetwork", bound=Network, covariant=True)


@dataclass(frozen=True)
class Model(Generic[AnyNetwork]):
    module: Any
    network: AnyNetwork
    has_new_head: bool = False

    @property
    def has_adapters(self) -> bool:
        return hasattr(self.module, "peft_config")

    @property
    def has_separate_head(self) -> bool:
        """Whether this is a scorer whose head is not part of the transformers module, and so needs its own file."""
        return isinstance(self.network, Scorer) and self.network.head not in self.module.modules()

    @property
    def bias(self) -> float:
        """That of a decoder's score head. It is 0 unless the head came with one."""
        return self.network.offset if isinstance(self.network, Scorer) else 0.0

    def trained_parameter_names(self) -> dict[torch.nn.Parameter, str]:
        """Returns each trained parameter's name in transformers. Checkpoints store these, so they must not change."""
        names = {parameter: name for name, parameter in self.module.named_parameters()}
        if isinstance(self.network, Scorer):
            names[self.network.head.weight] = "score_head.weight"
        return {parameter: names[parameter] for parameter in self.network.parameters() if parameter.requires_grad}


def as_scorer(module: Any, computation: Computation, head_weight: torch.Tensor, offset: float = 0.0) -> Model[Scorer]:
    """Puts a head on a decoder. If `module` is a classifier, the head becomes its own, and is saved with it."""
    backbone, head = STACK.backbone(module, computation), nn.Linear(head_weight.shape[1], 1, bias=False, device="meta")
    head.weight = nn.Parameter(head_weight.detach().to(module.get_input_embeddings().weight))
    if hasattr(module, "score"):
        module.score = head
    return Model(module, Scorer(backbone, head, offset))


def as_encoder_scorer(classifier: Any, separator: int | None) -> Model[Scorer]:
    return Model(classifier, Scorer(EncoderBackbone(classifier, separator), last_linear(classifier)))


def as_policy(module: Any, computation: Computation) -> Model[Policy]:
    has_huge_logits = module.config.model_type == "gpt_neox"
    head = CenteredHead(module.get_output_embeddings()) if has_huge_logits else STACK.lm_head(module)
    return Model(module, Policy(STACK.backbone(module, computation), head))


def head_width(module: Any) -> int:
    """Returns the width of the hidden states that a classifier's or a language model's head reads."""
    return int((module.score if hasattr(module, "score") else module.get_output_embeddings()).in_features)
