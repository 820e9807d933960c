"""Idefics3, the architecture of SmolVLM. It may split an image into tiles, each with its own tokens."""

import math
from collections.abc import Sequence
from typing import Any

import numpy
import torch
from PIL.Image import Image
from transformers import Idefics3ForConditionalGeneration
from transformers.models.idefics3.image_processing_idefics3 import get_resize_output_image_size
from transformers.models.idefics3.processing_idefics3 import get_image_prompt_string

from core.recipe.schema import ModelSection
from trainer.models.family import VisionFamily
from trainer.models.image_inputs import ImageInputs
from trainer.models.vision_encoder import ImageEncoder, run_encoder_layers


class Idefics3ImageEncoder(ImageEncoder):
    def __init__(self, model: Any) -> None:
        config = model.config.vision_config
        shape = (config.image_size // config.patch_size) ** 2, config.hidden_size
        super().__init__(model.model.vision_model, model.model.connector, shape)

    def features(self, pixels: torch.Tensor) -> torch.Tensor:
        encoder: Any = self.vision_encoder
        # The mask stays on the CPU: the embeddings read it tile by tile, and each read would sync with the GPU.
        patches = torch.ones(len(pixels), *(side // encoder.patch_size for side in pixels.shape[2:]), dtype=torch.bool)
        embeddings = encoder.embeddings(pixels, patches)
        states: torch.Tensor = encoder.post_layernorm(run_encoder_layers(encoder.encoder.layers, embeddings))
        return states


class Idefics3ImageInputs(ImageInputs):
    def __init__(self, processor: Any, config: Any, settings: ModelSection) -> None:
        super().__init__(processor, config, settings)
        if settings.image_splitting is not None:
            self.processor.image_processor.do_image_splitting = settings.image_splitting

    def placeholder(self, width: int, height: int) -> str:
        processor = self.processor
        text: str = get_image_prompt_string(
            *self._tile_grid(width, height),
            processor.image_seq_len,
            fake_token_around_image=str(processor.fake_image_token),
            image_token=self.token,
            global_img_token=processor.global_image_tag,
        )
        return text

    def _tile_grid(self, width: int, height: int) -> tuple[int, int]:
        """Computes the processor's rows and columns of tiles. Resizing every image to find out would take hours."""
        settings = self.processor.image_processor
        if not settings.do_image_splitting:
            return 0, 0
        if settings.do_resize:
            shape_only = numpy.broadcast_to(0, (height, width, 3))
            height, width = get_resize_output_image_size(shape_only, settings.size["longest_edge"], "channels_last")
        tile, aspect = settings.max_image_size["longest_edge"], width / height
        if width >= height:
            columns = math.ceil(width / tile)
            rows = math.ceil(int(columns * tile / aspect) / tile)
        else:
            rows = math.ceil(height / tile)
            columns = math.ceil(int(rows * tile * aspect) / tile)
        return (rows, columns) if rows * columns > 1 else (0, 0)

    def pixels(self, images: Sequence[Image]) -> torch.Tensor:
        # Passed as one conversation's images, so that the processor adds no blank tiles as padding.
        processed = self.processor.image_processor(
            [list(images)], input_data_format="channels_last", return_tensors="pt"
        )
        pixels: torch.Tensor = processed["pixel_values"][0]
        return pixels


FAMILY = VisionFamily(
    model_class=Idefics3ForConditionalGeneration,
    language_model=lambda model: model.model.text_model,
    image_encoder=Idefics3ImageEncoder,
    image_inputs=Idefics3ImageInputs,
)
