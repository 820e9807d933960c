"""LLaVA: a CLIP or SigLIP tower, and one token for each of an image's patches."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from PIL.Image import Image
from transformers import LlavaForConditionalGeneration

from core.base.errors import BadInput
from core.recipe.schema import ModelSection
from trainer.models.vision import VisionFamily
from trainer.models.vision_encoder import ImageEncoder, run_encoder_layers

CLASS_TOKENS = {"clip_vision_model": 1, "siglip_vision_model": 0}


class LlavaImageEncoder(ImageEncoder):
    def __init__(self, model: Any, tokens: int) -> None:
        config = model.config
        super().__init__(model.vision_tower, model.multi_modal_projector, (tokens, config.vision_config.hidden_size))
        self.layer: int = config.vision_feature_layer

    def features(self, pixels: torch.Tensor) -> torch.Tensor:
        tower: Any = self.tower.vision_model
        states = getattr(tower, "pre_layrnorm", torch.nn.Identity())(tower.embeddings(pixels))  # sic
        # transformers counts the embeddings as the first of the hidden states.
        states = run_encoder_layers(tower.encoder.layers[: self.layer % (len(tower.encoder.layers) + 1)], states)
        return states[:, -self.feature_shape[0] :]


class Llava(VisionFamily):
    model_class = LlavaForConditionalGeneration
    ends_with_eos = True

    def __init__(self, folder: Path, settings: ModelSection) -> None:
        super().__init__(folder, settings)
        tower = self.config.vision_config
        if tower.model_type not in CLASS_TOKENS:
            raise BadInput(
                f"the vision tower of {settings.source} has the architecture {tower.model_type}, "
                "which Scorewright does not train.",
                f"It takes these: {', '.join(CLASS_TOKENS)}.",
            )
        # Older processors lack these, and then count one image token too few. The export keeps the fix.
        self.processor.patch_size = tower.patch_size
        self.processor.num_additional_image_tokens = CLASS_TOKENS[tower.model_type]
        self.processor.vision_feature_select_strategy = self.config.vision_feature_select_strategy
        self.tokens_per_image = _tokens_per_image(self.config)

    def image_text(self, width: int, height: int) -> str:
        return self.image_token * self.tokens_per_image

    def pixels(self, images: Sequence[Image]) -> torch.Tensor | None:
        if not images:
            return None
        # Left to guess, the processor takes an image that is 1 or 3 pixels high for channels first.
        processed = self.processor.image_processor(list(images), input_data_format="channels_last", return_tensors="pt")
        pixels: torch.Tensor = processed["pixel_values"]
        return pixels

    @staticmethod
    def parts(model: Any) -> tuple[Any, ImageEncoder]:
        return model.language_model.base_model, LlavaImageEncoder(model, _tokens_per_image(model.config))


def _tokens_per_image(config: Any) -> int:
    tower, drops_first = config.vision_config, config.vision_feature_select_strategy == "default"
    return int((tower.image_size // tower.patch_size) ** 2 + CLASS_TOKENS[tower.model_type] - drops_first)


FAMILY = Llava
