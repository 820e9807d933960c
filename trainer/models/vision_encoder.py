"""Turns image pixels into embeddings for the language model."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention

from trainer.batching.pixels import ImagePixels

TILES_AT_ONCE = 8
MAX_KEPT_BYTES = 512 << 20


class ImageEncoder(nn.Module, ABC):
    """A frozen vision encoder, and the trainable projector on top of it."""

    def __init__(self, vision_encoder: nn.Module, projector: nn.Module, feature_shape: tuple[int, int]) -> None:
        super().__init__()
        self.vision_encoder = vision_encoder.requires_grad_(False)
        self.projector = projector
        self.feature_shape = feature_shape
        self._kept: dict[str, torch.Tensor] = {}
        self._kept_bytes = 0

    @abstractmethod
    def features(self, pixels: torch.Tensor) -> torch.Tensor:
        """Returns the vision encoder's output, which is the projector's input, as (tiles, *feature_shape)."""

    def train(self, mode: bool = True) -> "ImageEncoder":
        super().train(mode)
        self.vision_encoder.eval()
        return self

    def forward(self, images: Sequence[ImagePixels]) -> torch.Tensor:
        weight = next(self.projector.parameters())
        with torch.no_grad():
            # With no image, the projector still runs on an empty input. If one rank gave it no gradient, that rank's
            # ZeRO buckets would differ from the others', and the run would hang.
            features = [weight.new_zeros((0, *self.feature_shape))]
            for is_kept, run in groupby(images, lambda image: image.kept_as is not None):
                own = list(run)
                features += map(self._kept_features, own) if is_kept else self._encode(own)
        embeddings: torch.Tensor = self.projector(torch.cat(features))
        return embeddings.flatten(0, 1)

    def _encode(self, images: Sequence[ImagePixels]) -> list[torch.Tensor]:
        pixels, dtype = torch.cat([image.values for image in images]), next(self.projector.parameters()).dtype
        return [self.features(tiles.to(dtype)) for tiles in pixels.split(TILES_AT_ONCE)]

    def _kept_features(self, image: ImagePixels) -> torch.Tensor:
        """Such an image is always encoded alone, so its bits are the same whether they were kept or not."""
        assert image.kept_as is not None
        if (kept := self._kept.get(image.kept_as)) is not None:
            return kept.to(image.values.device, non_blocking=True)
        features = torch.cat(self._encode([image]))
        if self._kept_bytes + features.nbytes <= MAX_KEPT_BYTES:
            self._kept[image.kept_as] = features.to("cpu", non_blocking=True)  # only this stream will read it
            self._kept_bytes += features.nbytes
        return features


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
