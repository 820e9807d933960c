"""Gemma 3, whose images are pooled to a fixed number of tokens that attend to each other."""

from collections.abc import Sequence
from typing import Any

import torch
from PIL.Image import Image

from core.recipe.schema import ModelSection
from trainer.batching.pixels import ImagePixels
from trainer.encoding.vision import ImageInputs, VisionFamily, joined, random_tiles


class Gemma3ImageInputs(ImageInputs):
    def __init__(self, processor: Any, config: Any, settings: ModelSection) -> None:
        super().__init__(processor, config, settings)
        self.token = str(processor.tokenizer.image_token)
        processor.image_processor.do_pan_and_scan = False  # as the processor's own call does, whatever was saved
        self.refuse_cap_below(processor.image_seq_length)

    def placeholder(self, width: int, height: int) -> str:
        return str(self.processor.full_image_sequence)

    def pixels(self, image: Image) -> ImagePixels:
        return ImagePixels(self.process([image])["pixel_values"])


class Gemma3(VisionFamily):
    image_inputs = Gemma3ImageInputs
    projector = ("multi_modal_projector",)
    token_types_option = "token_type_ids"
    attends_within_images = True

    def arguments(self, images: Sequence[ImagePixels]) -> dict[str, torch.Tensor]:
        return {"pixel_values": joined(images)}

    def tower_name(self, config: Any) -> str:
        return "vision_tower"

    def patches_per_token(self, config: Any) -> int:
        return int(
            (config.vision_config.image_size // config.vision_config.patch_size) ** 2 // config.mm_tokens_per_image
        )

    def image_tokens(self, config: Any) -> int:
        return int(config.mm_tokens_per_image)

    def fit_shrunken(self, config: Any) -> None:
        config.vision_config.image_size, config.mm_tokens_per_image = 3 * config.vision_config.patch_size, 9

    def sample_image(self, config: Any, index: int) -> tuple[ImagePixels, int]:
        return ImagePixels(random_tiles(1, config)), self.image_tokens(config)


FAMILY = Gemma3()
