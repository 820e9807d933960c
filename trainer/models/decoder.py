"""Runs a transformers language model's decoder layers over a pack."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from trainer.attention.attend import PackedRows, attend
from trainer.batching.packing import Pack
from trainer.models.fused import Rotation, rotate


@dataclass(frozen=True)
class PackLayout:
    """What a decoder layer needs to know about its pack."""

    rotation: Rotation
    packed: PackedRows
    last_tokens: torch.Tensor | None = None
    """Set only in a scorer's last layer, where only each sequence's last token needs an output."""

    def wanted(self, states: torch.Tensor) -> torch.Tensor:
        """Selects the tokens whose outputs are needed: `last_tokens` if it is set, and otherwise all."""
        return states if self.last_tokens is None else states.index_select(0, self.last_tokens)

    def attend(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, dropout: float) -> torch.Tensor:
        """Applies RoPE and packed attention. `query` must hold only the tokens that `wanted` selects."""
        cos, sin = self.rotation
        query, key = rotate(query, (self.wanted(cos), self.wanted(sin))), rotate(key, self.rotation)
        only_last = self.last_tokens is not None
        return attend(query, key, value, self.packed, dropout=dropout, only_last=only_last).flatten(1)


class Decoder(nn.Module, ABC):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def embed(self, token_ids: torch.Tensor) -> torch.Tensor:
        embeddings: torch.Tensor = self.model.get_input_embeddings()(token_ids)
        return embeddings

    def forward(
        self, embeddings: torch.Tensor, pack: Pack, only_last: bool, recompute_layers: int, packed: PackedRows
    ) -> torch.Tensor:
        """Returns the final normed hidden states at `pack.last_tokens` if `only_last`, else at `pack.predictors`."""
        cos, sin = self.model.rotary_emb(embeddings, pack.positions.unsqueeze(0))
        layout = PackLayout((cos.transpose(0, 1), sin.transpose(0, 1)), packed)
        hidden = self.before_layers(embeddings)
        for index, layer in enumerate(self.model.layers):
            if only_last and index == len(self.model.layers) - 1:
                layout = replace(layout, last_tokens=pack.last_tokens)
            if index < recompute_layers and torch.is_grad_enabled():
                hidden = checkpoint(self.run_layer, layer, hidden, layout, use_reentrant=False)
            else:
                hidden = self.run_layer(layer, hidden, layout)
        return self.final_norm(hidden if only_last else hidden.index_select(0, pack.predictors))

    def before_layers(self, embeddings: torch.Tensor) -> torch.Tensor:
        return embeddings

    @abstractmethod
    def run_layer(self, layer: Any, hidden: torch.Tensor, layout: PackLayout) -> torch.Tensor:
        """Runs one layer, from (tokens, width) to (tokens that `layout.wanted` selects, width)."""

    @abstractmethod
    def final_norm(self, hidden: torch.Tensor) -> torch.Tensor: ...
