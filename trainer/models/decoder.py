"""Runs a transformers language model's own layers over a pack."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from trainer.batching.packing import Pack, RowLengths
from trainer.models.attention import packed_attention

Rotation = tuple[torch.Tensor, torch.Tensor]


@dataclass(frozen=True)
class PackLayout:
    """What a layer needs to know of its pack."""

    rotation: Rotation
    rows: Sequence[RowLengths]
    last_tokens: torch.Tensor | None = None
    """Set in a scorer's last layer, where no other token's output is ever read."""

    def wanted(self, states: torch.Tensor) -> torch.Tensor:
        return states if self.last_tokens is None else states.index_select(0, self.last_tokens)

    def attend(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, dropout: float) -> torch.Tensor:
        """`query` is that of the wanted tokens."""
        cos, sin = self.rotation
        query, key = rotate(query, (self.wanted(cos), self.wanted(sin))), rotate(key, self.rotation)
        return packed_attention(query, key, value, self.rows, dropout, only_last=self.last_tokens is not None)


class Decoder(nn.Module, ABC):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.recompute_layers = 0

    def embed(self, token_ids: torch.Tensor) -> torch.Tensor:
        embeddings: torch.Tensor = self.model.get_input_embeddings()(token_ids)
        return embeddings

    def forward(self, embeddings: torch.Tensor, pack: Pack, only_last: bool) -> torch.Tensor:
        """After the final norm: the states of each sequence's last token, or else of the predictors."""
        cos, sin = self.model.rotary_emb(embeddings, pack.positions.unsqueeze(0))
        layout = PackLayout((cos.transpose(0, 1), sin.transpose(0, 1)), pack.rows)
        hidden = self.before_layers(embeddings)
        for index, layer in enumerate(self.model.layers):
            if only_last and index == len(self.model.layers) - 1:
                layout = replace(layout, last_tokens=pack.last_tokens)
            if index < self.recompute_layers and torch.is_grad_enabled():
                hidden = checkpoint(self.run_layer, layer, hidden, layout, use_reentrant=False)
            else:
                hidden = self.run_layer(layer, hidden, layout)
        return self.final_norm(hidden if only_last else hidden.index_select(0, pack.predictors))

    def before_layers(self, embeddings: torch.Tensor) -> torch.Tensor:
        return embeddings

    @abstractmethod
    def run_layer(self, layer: Any, hidden: torch.Tensor, layout: PackLayout) -> torch.Tensor:
        """From (tokens, width) to (wanted tokens, width)."""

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
