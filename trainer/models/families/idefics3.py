"""Idefics3, the architecture of SmolVLM. It may split an image into tiles, each with its own tokens."""

from typing import Any

import numpy
import torch
from transformers import Idefics3ForConditionalGeneration
from transformers.models.idefics3.image_processing_idefics3 import get_resize_output_image_size
from transformers.models.idefics3.processing_idefics3 import get_image_prompt_string

from trainer.models.family import VisionLayers
from trainer.models.image_tiles import TiledImageInputs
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


class Idefics3ImageInputs(TiledImageInputs):
    def resized(self, width: int, height: int, longest_edge: int) -> tuple[int, int]:
        shape_only = numpy.broadcast_to(0, (height, width, 3))
        size: tuple[int, int] = get_resize_output_image_size(shape_only, longest_edge, "channels_last")
        return size

    def placeholder(self, width: int, height: int) -> str:
        processor = self.processor
        text: str = get_image_prompt_string(
            *self.tile_grid(width, height),
            processor.image_seq_len,
            fake_token_around_image=str(processor.fake_image_token),
            image_token=self.token,
            global_img_token=processor.global_image_tag,
        )
        return text


FAMILY = VisionLayers(
    model_class=Idefics3ForConditionalGeneration,
    language_model=lambda model: model.model.text_model,
    image_encoder=Idefics3ImageEncoder,
    image_inputs=Idefics3ImageInputs,
)
