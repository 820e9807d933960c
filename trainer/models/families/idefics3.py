"""Idefics3, the architecture of SmolVLM. It may split an image into tiles, each with its own tokens."""

from typing import Any

import torch
from transformers import Idefics3ForConditionalGeneration

from trainer.models.family import VisionLayers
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


FAMILY = VisionLayers(
    model_class=Idefics3ForConditionalGeneration,
    language_model=lambda model: model.model.text_model,
    image_encoder=Idefics3ImageEncoder,
)
