"""A model family is the set of parts that differ from one architecture to another."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from trainer.models.decoder import Decoder
from trainer.models.image_inputs import ImageInputs
from trainer.models.vision_encoder import ImageEncoder


@dataclass(frozen=True)
class TextFamily:
    decoder: type[Decoder]


@dataclass(frozen=True)
class VisionFamily:
    """A multimodal family. Its language model runs on the decoder of that model's own `TextFamily`."""

    model_class: Any
    """The transformers class that loads it."""
    language_model: Callable[[Any], Any]
    """Finds the language model, without its LM head, in the transformers model."""
    image_encoder: Callable[[Any], ImageEncoder]
    """Builds the image encoder from the transformers model."""
    image_inputs: type[ImageInputs]
    ends_with_eos: bool = False
    """Whether its chat template lacks an end-of-turn token."""


Family = TextFamily | VisionFamily
