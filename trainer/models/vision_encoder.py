"""Turns image pixels into embeddings for the language model."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention

TILES_AT_ONCE = 8


class ImageEncoder(nn.Module, ABC):
    """A frozen vision encoder, and the trainable projector on top of it."""

    def __init__(self, vision_encoder: nn.Module, projector: nn.Module, feature_shape: tuple[int, int]) -> None:
        super().__init__()
        self.vision_encoder = vision_encoder.requires_grad_(False)
        self.projector = projector
        self.feature_shape = feature_shape

    @abstractmethod
    def features(self, pixels: torch.Tensor) -> torch.Tensor:
        """Returns the vision encoder's output, which is the projector's input, as (tiles, *feature_shape)."""

    def train(self, mode: bool = True) -> "ImageEncoder":
        super().train(mode)
        self.vision_encoder.eval()
        return self

    def forward(self, pixels: torch.Tensor | None) -> torch.Tensor:
        weight = next(self.projector.parameters())
        with torch.no_grad():
            # With no image, the projector still runs on an empty input. If one rank gave it no gradient, that rank's
            # ZeRO buckets would differ from the others', and the run would hang.
            features = [weight.new_zeros((0, *self.feature_shape))]
            if pixels is not None:
                features = [self.features(tiles.to(weight.dtype)) for tiles in pixels.split(TILES_AT_ONCE)]
        embeddings: torch.Tensor = self.projector(torch.cat(features))
        return embeddings.flatten(0, 1)


def run_encoder_layers(layers: Iterable[Any], states: torch.Tensor) -> torch.Tensor:
    """Runs CLIP, SigLIP or Idefics3 encoder layers, which share one structure, so that all use fused attention."""
    for layer in layers:
        attention, normed = layer.self_attn, layer.layer_norm1(states)
        query, key, value = (
            projection(normed).unflatten(-1, (attention.num_heads, -1)).transpose(1, 2)
            for projection in (attention.q_proj, attention.k_proj, attention.v_proj)
        )
        states = states + attention.out_proj(scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2))
        states = states + layer.mlp(layer.layer_norm2(states))
    return states
