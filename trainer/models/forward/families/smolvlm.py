"""SmolVLM and Idefics3, which split an image into tiles."""

from collections.abc import Sequence
from typing import Any

import numpy
import torch
from transformers.models.idefics3.image_processing_pil_idefics3 import get_resize_output_image_size

from trainer.batching.pixels import ImagePixels
from trainer.encoding.tiles import TiledImageInputs
from trainer.models.forward.family import ForwardVision, joined, random_tiles


class SmolVlmImageInputs(TiledImageInputs):
    def resized(self, width: int, height: int, longest_edge: int) -> tuple[int, int]:
        size: tuple[int, int] = get_resize_output_image_size(numpy.broadcast_to(0, (3, height, width)), longest_edge)
        return size

    def placeholder(self, width: int, height: int) -> str:
        rows, columns = self.tile_grid(width, height)
        return str(self.processor.replace_image_token({"rows": [[rows]], "cols": [[columns]]}, 0))


class SmolVlm(ForwardVision):
    projector = ("connector",)

    def arguments(self, images: Sequence[ImagePixels]) -> dict[str, torch.Tensor]:
        return {"pixel_values": joined(images)[None]}

    def image_tokens(self, config: Any) -> int:
        """As on the other stack, estimates count one tile. A rehearsal has the real rows."""
        return int(config.vision_config.image_size // config.vision_config.patch_size // config.scale_factor) ** 2

    def fit_shrunken(self, config: Any) -> None:
        config.vision_config.image_size = 2 * config.scale_factor * config.vision_config.patch_size

    def sample_image(self, config: Any, index: int) -> tuple[ImagePixels, int]:
        return ImagePixels(random_tiles(1 + index, config)), (1 + index) * self.image_tokens(config)


FAMILY = SmolVlm(image_inputs=SmolVlmImageInputs)
