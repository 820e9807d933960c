"""The image inputs of LLaVA: one token for each patch of a CLIP or SigLIP vision encoder."""

from typing import Any

from PIL.Image import Image

from core.architectures.table import VISION_ARCHITECTURES
from core.base.errors import BadInput
from core.recipe.schema import ModelSection
from trainer.batching.pixels import ImagePixels
from trainer.encoding.image_inputs import ImageInputs

VISION_ENCODERS = ("clip_vision_model", "siglip_vision_model")


class LlavaImageInputs(ImageInputs):
    def __init__(self, processor: Any, config: Any, settings: ModelSection) -> None:
        super().__init__(processor, config, settings)
        encoder = config.vision_config
        self._tokens_per_image = tokens_per_tile(config)
        self.refuse_cap_below(self._tokens_per_image)
        # Older processors lack these settings, and then count one image token too few. The export keeps the fix.
        processor.patch_size = encoder.patch_size
        processor.num_additional_image_tokens = VISION_ARCHITECTURES[encoder.model_type].class_tokens
        processor.vision_feature_select_strategy = config.vision_feature_select_strategy

    def placeholder(self, width: int, height: int) -> str:
        return self.token * self._tokens_per_image

    def pixels(self, image: Image) -> ImagePixels:
        return ImagePixels(self.process([image])["pixel_values"])


def tokens_per_tile(config: Any) -> int:
    encoder, drops_first = config.vision_config, config.vision_feature_select_strategy == "default"
    if encoder.model_type not in VISION_ENCODERS:
        raise BadInput(
            f"the model's vision encoder has the architecture {encoder.model_type}, which Scorewright does not train.",
            f"It supports these vision encoders: {', '.join(VISION_ENCODERS)}.",
            cause="unknown_vision_encoder",
        )
    patches = (encoder.image_size // encoder.patch_size) ** 2
    return int(patches + VISION_ARCHITECTURES[encoder.model_type].class_tokens - drops_first)
