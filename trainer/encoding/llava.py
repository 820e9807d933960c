"""LLaVA: one token for each patch of a CLIP or SigLIP vision encoder, so all images have the same number."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from PIL.Image import Image

from core.architectures.table import VISION_ARCHITECTURES
from core.base.errors import BadInput
from core.recipe.schema import ModelSection
from trainer.batching.pixels import ImagePixels
from trainer.encoding.vision import ImageInputs, VisionFamily, joined, random_tiles

if TYPE_CHECKING:
    import torch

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


class Llava(VisionFamily):
    image_inputs: type[ImageInputs] = LlavaImageInputs
    ends_with_eos = True
    projector: tuple[str, ...] = ("multi_modal_projector",)

    def arguments(self, images: Sequence[ImagePixels]) -> dict[str, torch.Tensor]:
        return {"pixel_values": joined(images)}

    def tower_name(self, config: Any) -> str | None:
        """If it joins the features of several layers, that is left to `forward`."""
        return "vision_tower" if isinstance(config.vision_feature_layer, int) else None

    def tower_layers(self, config: Any) -> int:
        """transformers counts the embeddings as the first of the hidden states."""
        return int(config.vision_feature_layer % (config.vision_config.num_hidden_layers + 1))

    def features(self, tower: Any, tiles: torch.Tensor, config: Any) -> torch.Tensor:
        return super().features(tower, tiles, config)[:, -tokens_per_tile(config) :]

    def image_tokens(self, config: Any) -> int:
        return tokens_per_tile(config)

    def fit_shrunken(self, config: Any) -> None:
        config.vision_config.image_size = 2 * config.vision_config.patch_size

    def sample_image(self, config: Any, index: int) -> tuple[ImagePixels, int]:
        return ImagePixels(random_tiles(1, config)), self.image_tokens(config)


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


FAMILY = Llava()
