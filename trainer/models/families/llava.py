"""LLaVA: a CLIP or SigLIP vision encoder, and one token for each of an image's patches."""

from collections.abc import Sequence
from typing import Any

import torch
from PIL.Image import Image
from transformers import LlavaForConditionalGeneration

from core.architectures.table import VISION_ARCHITECTURES
from core.base.errors import BadInput
from core.recipe.schema import ModelSection
from trainer.models.family import VisionFamily
from trainer.models.image_inputs import ImageInputs
from trainer.models.vision_encoder import ImageEncoder, run_encoder_layers

VISION_ENCODERS = ("clip_vision_model", "siglip_vision_model")


class LlavaImageEncoder(ImageEncoder):
    def __init__(self, model: Any) -> None:
        shape = _tokens_per_image(model.config), model.config.vision_config.hidden_size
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


class LlavaImageInputs(ImageInputs):
    def __init__(self, processor: Any, config: Any, settings: ModelSection) -> None:
        super().__init__(processor, config, settings)
        encoder = config.vision_config
        if encoder.model_type not in VISION_ENCODERS:
            raise BadInput(
                f"the vision encoder of {settings.source} has the architecture {encoder.model_type}, "
                "which Scorewright does not train.",
                f"It supports these vision encoders: {', '.join(VISION_ENCODERS)}.",
            )
        # Older processors lack these settings, and then count one image token too few. The export keeps the fix.
        processor.patch_size = encoder.patch_size
        processor.num_additional_image_tokens = VISION_ARCHITECTURES[encoder.model_type].class_tokens
        processor.vision_feature_select_strategy = config.vision_feature_select_strategy
        self._tokens_per_image = _tokens_per_image(config)

    def placeholder(self, width: int, height: int) -> str:
        return self.token * self._tokens_per_image

    def pixels(self, images: Sequence[Image]) -> torch.Tensor:
        # Without the format, the processor mistakes an image that is 1 or 3 pixels high for channels-first.
        processed = self.processor.image_processor(list(images), input_data_format="channels_last", return_tensors="pt")
        pixels: torch.Tensor = processed["pixel_values"]
        return pixels


def _tokens_per_image(config: Any) -> int:
    encoder, drops_first = config.vision_config, config.vision_feature_select_strategy == "default"
    patches = (encoder.image_size // encoder.patch_size) ** 2
    return int(patches + VISION_ARCHITECTURES[encoder.model_type].class_tokens - drops_first)


FAMILY = VisionFamily(
    model_class=LlavaForConditionalGeneration,
    language_model=lambda model: model.language_model.base_model,
    image_encoder=LlavaImageEncoder,
    image_inputs=LlavaImageInputs,
    ends_with_eos=True,
)
