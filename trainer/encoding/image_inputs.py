"""The interface for turning an image into a multimodal model's inputs: tokens in the text, and pixels.

Reference: models > Images

Each model's own processor prepares its images, with Pillow. `model.max_image_tokens` caps an image's tokens.

- In Qwen-VL and Qwen3.5 they follow its area, up to the processor's limit, which is usually 16,384. Under a cap it is
  scaled down. An image too narrow to fit, or with sides over 200 to 1, breaks its row.
- `llava_next` has those of the whole image, and of the grid of tiles that fits it best. Under a cap, only the grids
  that fit are used.
- `idefics3` and `smolvlm` have those of up to 17 tiles, or of one with `model.image_splitting=false`. Under a cap there
  are fewer tiles.
- `llava` and `gemma3` have a fixed number, and refuse a lower cap. Gemma's pan and scan is off.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from PIL.Image import Image

from core.base.errors import BadInput
from core.recipe.schema import ModelSection
from trainer.batching.pixels import ImagePixels


class ImageInputs(ABC):
    """A subclass may change the processor and the config to obey the settings. The export keeps those changes."""

    def __init__(self, processor: Any, config: Any, settings: ModelSection) -> None:
        self.processor, self.settings = processor, settings
        self.marker = str(processor.image_token)
        """What the chat template writes for an image."""
        self.token = self.marker
        """The token whose embedding the image's features replace."""

    @abstractmethod
    def placeholder(self, width: int, height: int) -> str:
        """Returns the text that the processor substitutes for an image of this size."""

    @abstractmethod
    def pixels(self, image: Image) -> ImagePixels: ...

    def refuse_cap_below(self, fewest_tokens: int) -> None:
        if (cap := self.settings.max_image_tokens) and cap < fewest_tokens:
            raise BadInput(
                f"model.max_image_tokens is {cap:,}, and an image in {self.settings.source} needs {fewest_tokens:,}.",
                "Raise it, or set it to null.",
                cause="image_cap_too_low",
            )

    def process(self, images: Any) -> Any:
        # Without the format, the processor mistakes an image that is 1 or 3 pixels high for channels-first.
        return self.processor.image_processor(images, input_data_format="channels_last", return_tensors="pt")


@dataclass(frozen=True, kw_only=True)
class VisionFamily:
    """How a multimodal model's conversations and images become its inputs. Each stack adds how it is computed."""

    image_inputs: type[ImageInputs]
    ends_with_eos: bool = False
    """Whether its chat template lacks an end-of-turn token."""
