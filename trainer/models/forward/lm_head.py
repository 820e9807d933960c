"""Turns hidden states into logits as the model's own `forward` does, with any scale or soft cap."""

from typing import Any

import torch
from torch import nn

from trainer.models.submodules import base_model_of, name_of, with_submodule


class LmHead(nn.Module):
    """The whole model, with its base model replaced by one that returns its input."""

    def __init__(self, module: Any) -> None:
        super().__init__()
        self.out_features = module.get_output_embeddings().out_features
        self.model = with_submodule(module, name_of(base_model_of(module), module), _PassThrough())

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.model(inputs_embeds=states[None], use_cache=False).logits.squeeze(0)
        return logits


class _PassThrough(nn.Module):
    def forward(self, *_: Any, inputs_embeds: torch.Tensor, **__: Any) -> "_Output":
        return _Output(inputs_embeds)

    decoder = forward  # OPT calls its base model's decoder


class _Output:
    """Stands for any of transformers' output classes, with only the hidden states filled in."""

    def __init__(self, states: torch.Tensor) -> None:
        self.last_hidden_state = states

    def __getitem__(self, index: int) -> torch.Tensor:
        return (self.last_hidden_state,)[index]

    def __getattr__(self, name: str) -> None:
        return None
