"""SmolVLM and Idefics3, which may split an image into tiles that each have their own tokens."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy
from PIL.Image import Image

from core.recipe.schema import ModelSection
from trainer.batching.pixels import ImagePixels
from trainer.encoding.vision import ImageInputs, VisionFamily, joined, random_tiles

if TYPE_CHECKING:
    import torch


class SmolVlmImageInputs(ImageInputs):
    """transformers-4.48 has its own `resized` and `placeholder`, in its stack's module."""

    def __init__(self, processor: Any, config: Any, settings: ModelSection) -> None:
        super().__init__(processor, config, settings)
        images = processor.image_processor
        if settings.image_splitting is not None:
            images.do_image_splitting = settings.image_splitting
        self.refuse_cap_below(processor.image_seq_len)
        if settings.max_image_tokens and images.do_image_splitting:
            side = math.isqrt(settings.max_image_tokens // processor.image_seq_len - 1)  # one tile is the whole image
            longest = min(images.size["longest_edge"], max(side, 1) * images.max_image_size["longest_edge"])
            images.size["longest_edge"], images.do_resize = longest, True

    def resized(self, width: int, height: int, longest_edge: int) -> tuple[int, int]:
        """Returns the height and width that the processor first resizes an image to."""
        from transformers.models.idefics3.image_processing_pil_idefics3 import get_resize_output_image_size

        size: tuple[int, int] = get_resize_output_image_size(numpy.broadcast_to(0, (3, height, width)), longest_edge)
        return size

    def placeholder(self, width: int, height: int) -> str:
        rows, columns = self.tile_grid(width, height)
        return str(self.processor.replace_image_token({"rows": [[rows]], "cols": [[columns]]}, 0))

    def tile_grid(self, width: int, height: int) -> tuple[int, int]:
        """Computes the processor's rows and columns of tiles. Resizing every image to find out would take hours."""
        settings = self.processor.image_processor
        if not settings.do_image_splitting:
            return 0, 0
        if settings.do_resize:
            height, width = self.resized(width, height, settings.size["longest_edge"])
        tile, aspect = settings.max_image_size["longest_edge"], width / height
        if width >= height:
            columns = math.ceil(width / tile)
            rows = math.ceil(int(columns * tile / aspect) / tile)
        else:
            rows = math.ceil(height / tile)
            columns = math.ceil(int(rows * tile * aspect) / tile)
        return (rows, columns) if rows * columns > 1 else (0, 0)

    def pixels(self, image: Image) -> ImagePixels:
        return ImagePixels(self.process([[image]])["pixel_values"][0])


class SmolVlm(VisionFamily):
    image_inputs: type[ImageInputs] = SmolVlmImageInputs
    projector = ("connector",)

    def arguments(self, images: Sequence[ImagePixels]) -> dict[str, torch.Tensor]:
        return {"pixel_values": joined(images)[None]}

    def tower_name(self, config: Any) -> str:
        return "vision_model"

    def patches_per_token(self, config: Any) -> int:
        return int(config.scale_factor) ** 2

    def image_tokens(self, config: Any) -> int:
        """Estimates count one tile. A rehearsal has the real rows."""
        return int(config.vision_config.image_size // config.vision_config.patch_size // config.scale_factor) ** 2

    def fit_shrunken(self, config: Any) -> None:
        config.vision_config.image_size = 2 * config.scale_factor * config.vision_config.patch_size

    def sample_image(self, config: Any, index: int) -> tuple[ImagePixels, int]:
        return ImagePixels(random_tiles(1 + index, config)), (1 + index) * self.image_tokens(config)


FAMILY = SmolVlm()
