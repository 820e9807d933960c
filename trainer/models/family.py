"""A model family is the set of parts that differ from one architecture to another."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from trainer.models.decoder import Decoder
from trainer.models.vision_encoder import ImageEncoder


@dataclass(frozen=True)
class TextLayers:
    """A text family of the transformers-4.48 stack."""

    decoder: type[Decoder]


@dataclass(frozen=True, kw_only=True)
class VisionLayers:
    """A multimodal family of the transformers-4.48 stack. Its language model has `TextLayers` of its own."""

    model_class: Any
    """The transformers class that loads it."""
    language_model: Callable[[Any], Any]
    """Finds the language model, without its LM head, in the transformers model."""
    image_encoder: Callable[[Any], ImageEncoder]
    """Builds the image encoder from the transformers model."""
