"""Runs an encoder's own sequence classifier, on whole sequences: its prompt sees its response, so nothing is shared."""

import re
from typing import Any

import torch
from torch import nn

from trainer.batching.packing import Pack
from trainer.batching.sequences import WholeSequences
from trainer.models.backbones.base import Backbone
from trainer.models.backbones.layers import turn_off_layer_drop, wrap_layers
from trainer.models.backbones.submodules import layers_of, name_of, with_submodule

HEAD_LAYER = re.compile(r"(classifier|pre_classifier|head|(\w+\.)?pooler)(?=\.|$)")
"""Matches the layers that a classifier adds to a pretrained encoder."""


class EncoderBackbone(Backbone):
    """The classifier without its last linear layer, which the scorer applies in fp32."""

    def __init__(self, module: Any, separator: int | None) -> None:
        """`separator` is the token after which the second segment starts, if the model tells segments apart."""
        super().__init__()
        self.model = with_submodule(module, name_of(last_linear(module), module), nn.Identity())
        self._separator = separator
        self._head_layers = {name: each for name, each in module.named_modules() if HEAD_LAYER.fullmatch(name)}
        turn_off_layer_drop(self.model)
        wrap_layers(self.layers, lambda: self.recompute_layers)

    @property
    def layers(self) -> nn.ModuleList:
        return layers_of(self.model.base_model)

    def head_layers(self) -> dict[str, nn.Module]:
        return self._head_layers

    def forward(self, pack: Pack, only_last: bool) -> torch.Tensor:
        pooled: dict[int, torch.Tensor] = {}
        for group in WholeSequences(pack).groups():
            arguments = {"input_ids": group.token_ids, "attention_mask": group.attention_mask}
            if self._separator is not None:
                is_separator = (group.token_ids == self._separator).long()
                arguments["token_type_ids"] = (is_separator.cumsum(1) - is_separator).clamp(max=1)
            pooled.update(zip(group.indices, self.model(**arguments).logits, strict=True))
        return torch.stack([pooled[index] for index in sorted(pooled)])


def last_linear(classifier: nn.Module) -> nn.Linear:
    return [each for each in classifier.modules() if isinstance(each, nn.Linear) and each.out_features == 1][-1]


def draw_head(classifier: Any, missing: set[str], seed: int) -> None:
    """Initializes the missing matrices as transformers does, but on the CPU, to be the same on any device."""
    generator, deviation = torch.Generator().manual_seed(seed), classifier.config.initializer_range
    for name, parameter in classifier.named_parameters():
        if name in missing and parameter.ndim > 1:
            parameter.data.copy_(torch.empty(parameter.shape).normal_(0, deviation, generator=generator))
