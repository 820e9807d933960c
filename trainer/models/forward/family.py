"""What a multimodal model's own `forward` needs to be told about images."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch

from core.architectures.table import ARCHITECTURES
from trainer.batching.packing import Pack
from trainer.batching.pixels import ImagePixels
from trainer.encoding.image_inputs import VisionFamily


class ForwardVision(VisionFamily, ABC):
    projector: tuple[str, ...]
    """How the names of the trained parameters outside the language model start, within the base model."""
    token_types_option: str | None = None
    """The argument that marks the image tokens of a whole sequence, if `forward` needs one."""
    attends_within_images = False
    """Whether an image's tokens attend to each other in both directions."""

    @abstractmethod
    def arguments(self, images: Sequence[ImagePixels]) -> dict[str, torch.Tensor]:
        """Returns the arguments that give `forward` these images."""

    def positions(self, model: Any, pack: Pack) -> torch.Tensor:
        """Returns the `position_ids` of a pack."""
        return pack.positions[None]

    @abstractmethod
    def image_tokens(self, config: Any) -> int:
        """Returns the number of tokens for an image, for estimates. Where it varies, this is the most."""

    def pixels_per_token(self, config: Any) -> int:
        """Returns how many of an image's pixels make a token, or 0 if the tokens do not follow its area."""
        return 0

    @abstractmethod
    def fit_shrunken(self, config: Any) -> None:
        """Adjusts a config whose parts were shrunk one by one, so that they fit together and images are small."""

    @abstractmethod
    def sample_image(self, config: Any, index: int) -> tuple[ImagePixels, int]:
        """Returns a random image with its number of tokens. Where sizes can vary, `index` 0 and 1 differ in size."""


def vision_family(config: Any) -> ForwardVision | None:
    architecture = ARCHITECTURES.get(config.model_type)
    if not (architecture and architecture.vision_family):
        return None
    family: ForwardVision = importlib.import_module(f"{__package__}.families.{architecture.vision_family}").FAMILY
    return family


def joined(images: Sequence[ImagePixels]) -> torch.Tensor:
    return torch.cat([image.values for image in images])


def random_tiles(count: int, config: Any) -> torch.Tensor:
    return torch.randn(count, 3, config.vision_config.image_size, config.vision_config.image_size)
