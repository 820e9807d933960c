"""Embeds a pack's images before the language model runs, so that the features of one that repeats can be kept."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
from torch import nn

from trainer.batching.pixels import ImagePixels
from trainer.encoding.vision import VisionFamily, joined
from trainer.models.backbones.submodules import with_submodule
from trainer.models.stacks.current import STACK

TILES_AT_ONCE = 8
MAX_KEPT_BYTES = 512 << 20


class ImageEncoder:
    """Runs a model's frozen vision encoder, and the trained projector on top of it."""

    def __init__(self, model: Any, family: VisionFamily, tower_name: str) -> None:
        self._model, self._family = model, family
        self.tower = model.get_submodule(tower_name)
        STACK.use_fused_attention(self.tower)
        if (layers := family.tower_layers(model.config)) is not None:
            self.tower = _stopping_after(layers, self.tower)
        self._kept: dict[str, torch.Tensor] = {}
        self._kept_bytes = 0

    def __call__(self, images: Sequence[ImagePixels]) -> torch.Tensor:
        """Returns the embeddings of the images' tokens, as (tokens, width)."""
        features: list[torch.Tensor] = []
        with torch.no_grad():
            for is_kept, run in groupby(images, lambda image: image.kept_as is not None):
                own = list(run)
                features += map(self._kept_features, own) if is_kept else self._encode(own)
        return self._family.project(self._model, torch.cat(features), images)

    def _encode(self, images: Sequence[ImagePixels]) -> list[torch.Tensor]:
        dtype, config = next(self.tower.parameters()).dtype, self._model.config
        return [
            self._family.features(self.tower, each.to(dtype), config) for each in joined(images).split(TILES_AT_ONCE)
        ]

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


def _stopping_after(layers: int, tower: Any) -> Any:
    """Returns a CLIP or SigLIP encoder with the same weights, whose output is that of this many layers."""
    tower = getattr(tower, "vision_model", tower)
    shortened = with_submodule(tower, "encoder.layers", tower.encoder.layers[:layers])
    shortened.post_layernorm, shortened.use_head = nn.Identity(), False
    return shortened.eval()
