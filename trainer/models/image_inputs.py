"""The interface for turning an image into a multimodal model's inputs: tokens in the text, and pixels."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from PIL.Image import Image

from core.recipe.schema import ModelSection


class ImageInputs(ABC):
    def __init__(self, processor: Any, config: Any, settings: ModelSection) -> None:
        self.processor = processor
        self.token = str(processor.image_token)

    @abstractmethod
    def placeholder(self, width: int, height: int) -> str:
        """Returns the text that the processor substitutes for an image of this size."""

    @abstractmethod
    def pixels(self, images: Sequence[Image]) -> torch.Tensor:
        """Returns the tiles of one or more images, in order, as (tiles, channels, height, width)."""
