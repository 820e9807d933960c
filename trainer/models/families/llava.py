"""LLaVA: a CLIP or SigLIP vision encoder, and one token for each of an image's patches."""

from typing import Any

import torch
from transformers import LlavaForConditionalGeneration

from trainer.encoding.llava import tokens_per_tile
from trainer.models.family import VisionLayers
from trainer.models.vision_encoder import ImageEncoder, run_encoder_layers


class LlavaImageEncoder(ImageEncoder):
    def __init__(self, model: Any) -> None:
        shape = tokens_per_tile(model.config), model.config.vision_config.hidden_size
        super().__init__(model.vision_tower, model.multi_modal_projector, shape)
        self.layer: int = model.config.vision_feature_layer

    def features(self, pixels: torch.Tensor) -> torch.Tensor:
        encoder: Any = self.vision_encoder.vision_model
        states = getattr(encoder, "pre_layrnorm", torch.nn.Identity())(
            encoder.embeddings(pixels)
        )  # CLIP's own spelling
        # transformers counts the embeddings as the first of the hidden states.
        layers = encoder.encoder.layers
        return run_encoder_layers(layers[: self.layer % (len(layers) + 1)], states)[:, -self.feature_shape[0] :]


FAMILY = VisionLayers(
    model_class=LlavaForConditionalGeneration,
    language_model=lambda model: model.language_model.base_model,
    image_encoder=LlavaImageEncoder,
)
