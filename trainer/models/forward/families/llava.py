"""LLaVA, whose images all have the same number of tokens."""

from collections.abc import Sequence
from typing import Any

import torch

from trainer.batching.pixels import ImagePixels
from trainer.encoding.llava import LlavaImageInputs, tokens_per_tile
from trainer.models.forward.family import ForwardVision, joined, random_tiles


class Llava(ForwardVision):
    projector: tuple[str, ...] = ("multi_modal_projector",)

    def arguments(self, images: Sequence[ImagePixels]) -> dict[str, torch.Tensor]:
        return {"pixel_values": joined(images)}

    def image_tokens(self, config: Any) -> int:
        return tokens_per_tile(config)

    def fit_shrunken(self, config: Any) -> None:
        config.vision_config.image_size = 2 * config.vision_config.patch_size

    def sample_image(self, config: Any, index: int) -> tuple[ImagePixels, int]:
        return ImagePixels(random_tiles(1, config)), self.image_tokens(config)


FAMILY = Llava(image_inputs=LlavaImageInputs, ends_with_eos=True)
