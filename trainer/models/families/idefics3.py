"""Idefics3, the architecture of SmolVLM. It may cut an image into tiles, each with its own tokens."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy
import torch
from PIL.Image import Image
from transformers import Idefics3ForConditionalGeneration
from transformers.models.idefics3.image_processing_idefics3 import get_resize_output_image_size
from transformers.models.idefics3.processing_idefics3 import get_image_prompt_string

from core.recipe.schema import ModelSection
from trainer.models.vision import VisionFamily
from trainer.models.vision_encoder import ImageEncoder, run_encoder_layers


class Idefics3ImageEncoder(ImageEncoder):
    def features(self, pixels: torch.Tensor) -> torch.Tensor:
        tower: Any = self.tower
        # On the CPU, because the embeddings read it tile by tile, and would wait for the GPU each time.
        patches = torch.ones(len(pixels), *(side // tower.patch_size for side in pixels.shape[2:]), dtype=torch.bool)
        embeddings = tower.embeddings(pixels, patches)
        states: torch.Tensor = tower.post_layernorm(run_encoder_layers(tower.encoder.layers, embeddings))
        return states


class Idefics3(VisionFamily):
    model_class = Idefics3ForConditionalGeneration

    def __init__(self, folder: Path, settings: ModelSection) -> None:
        super().__init__(folder, settings)
        if settings.image_splitting is not None:
            self.processor.image_processor.do_image_splitting = settings.image_splitting

    def image_text(self, width: int, height: int) -> str:
        processor = self.processor
        text: str = get_image_prompt_string(
            *self._tile_grid(width, height),
            processor.image_seq_len,
            fake_token_around_image=str(processor.fake_image_token),
            image_token=self.image_token,
            global_img_token=processor.global_image_tag,
        )
        return text

    def _tile_grid(self, width: int, height: int) -> tuple[int, int]:
        """The processor's rows and columns, from the size alone: resizing every image would take hours."""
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

    def pixels(self, images: Sequence[Image]) -> torch.Tensor | None:
        if not images:
            return None
        # As one conversation's images, so that no blank tiles are added as padding.
        processed = self.processor.image_processor(
            [list(images)], input_data_format="channels_last", return_tensors="pt"
        )
        pixels: torch.Tensor = processed["pixel_values"][0]
        return pixels

    @staticmethod
    def parts(model: Any) -> tuple[Any, ImageEncoder]:
        inner, tower = model.model, model.config.vision_config
        shape = (tower.image_size // tower.patch_size) ** 2, tower.hidden_size
        return inner.text_model, Idefics3ImageEncoder(inner.vision_model, inner.connector, shape)


FAMILY = Idefics3
