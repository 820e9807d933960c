"""An image as a model takes it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # tokenizing imports this module, and runs without torch
    import torch


@dataclass(frozen=True)
class ImagePixels:
    """One image, as its model's processor prepares it."""

    values: "torch.Tensor"
    """Its tiles or patches, along the first dimension."""
    size: tuple[int, int] = (0, 0)
    """Its height and width, for a model that needs them, in that model's unit."""
    kept_as: str | None = None
    """The name under which a frozen vision encoder may keep its features."""
