"""Runs a transformers language model's own layers over a pack."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from trainer.packing import Pack, Segments

Rotation = tuple[torch.Tensor, torch.Tensor]


class Decoder(nn.Module, ABC):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.recompute_layers = 0

    def embed(self, token_ids: torch.Tensor) -> torch.Tensor:
        embeddings: torch.Tensor = self.model.get_input_embeddings()(token_ids)
        return embeddings

    def forward(self, embeddings: torch.Tensor, pack: Pack) -> torch.Tensor:
        """The state of each sequence's last token, after the final norm."""
        cos, sin = self.model.rotary_emb(embeddings, pack.positions.unsqueeze(0))
        rotation = cos.transpose(0, 1), sin.transpose(0, 1)
        hidden = self.before_layers(embeddings)
        for index, layer in enumerate(self.model.layers):
            if index < self.recompute_layers and torch.is_grad_enabled():
                hidden = checkpoint(self.run_layer, layer, hidden, rotation, pack.rows, use_reentrant=False)
            else:
                hidden = self.run_layer(layer, hidden, rotation, pack.rows)
        return self.final_norm(hidden.index_select(0, pack.last_tokens))

    def before_layers(self, embeddings: torch.Tensor) -> torch.Tensor:
        return embeddings

    @abstractmethod
    def run_layer(self, layer: Any, hidden: torch.Tensor, rotation: Rotation, rows: Sequence[Segments]) -> torch.Tensor:
        """`hidden` is (tokens, width)."""

    @abstractmethod
    def final_norm(self, hidden: torch.Tensor) -> torch.Tensor: ...


def rotate(states: torch.Tensor, rotation: Rotation) -> torch.Tensor:
    """RoPE on (tokens, heads, head size). Where it covers only part of a head, the rest passes through."""
    cos, sin = rotation
    turned = cos.shape[-1]
    if turned < states.shape[-1]:
        return torch.cat([rotate(states[..., :turned], rotation), states[..., turned:]], dim=-1)
    first, second = states.chunk(2, dim=-1)
    return states * cos + torch.cat([-second, first], dim=-1) * sin
