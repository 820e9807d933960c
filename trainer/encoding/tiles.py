"""The image inputs of Idefics3 and SmolVLM, which may split an image into tiles that each have their own tokens."""

import math
from abc import abstractmethod
from typing import Any

from PIL.Image import Image

from core.recipe.schema import ModelSection
from trainer.batching.pixels import ImagePixels
from trainer.encoding.image_inputs import ImageInputs


class TiledImageInputs(ImageInputs):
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

    @abstractmethod
    def resized(self, width: int, height: int, longest_edge: int) -> tuple[int, int]:
        """Returns the height and width that the processor first resizes an image to."""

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
