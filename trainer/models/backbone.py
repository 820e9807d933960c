"""The interface of a model without its head."""

from abc import ABC, abstractmethod

import torch
from torch import nn

from trainer.batching.packing import Pack


class Backbone(nn.Module, ABC):
    recompute_layers = 0
    """How many of the first layers are recomputed in the backward pass."""

    @property
    @abstractmethod
    def layers(self) -> nn.ModuleList:
        """The language model's layers, which LoRA adapts and quantization shrinks."""

    @abstractmethod
    def forward(self, pack: Pack, only_last: bool) -> torch.Tensor:
        """Returns the head's input: one row for each sequence if `only_last`, else one for each predicted token."""

    def head_layers(self) -> dict[str, nn.Module]:
        """Returns, by name, the layers that belong to the head although they run here. LoRA trains them in full."""
        return {}
