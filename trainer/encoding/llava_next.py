"""LLaVA-NeXT: the whole image as one tile, then the grid of tiles that fits it best, with a token to end each row."""

from collections.abc import Sequence
from typing import Any

import torch
from PIL.Image import Image

from core.recipe.schema import ModelSection
from trainer.batching.pixels import ImagePixels
from trainer.encoding.llava import Llava, LlavaImageInputs, tokens_per_tile
from trainer.encoding.vision import joined, random_tiles


class LlavaNextImageInputs(LlavaImageInputs):
    def __init__(self, processor: Any, config: Any, settings: ModelSection) -> None:
        super().__init__(processor, config, settings)
        if cap := settings.max_image_tokens:
            one_tile = [config.vision_config.image_size] * 2
            self.refuse_cap_below(_most_tokens(config, one_tile))
            grids = [each for each in config.image_grid_pinpoints if _most_tokens(config, each) <= cap]
            config.image_grid_pinpoints = processor.image_processor.image_grid_pinpoints = grids or [one_tile]
        self._tile = torch.empty(1, 1, 3, *[config.vision_config.image_size] * 2, device="meta")

    def placeholder(self, width: int, height: int) -> str:
        return str(
            self.processor.replace_image_token({"image_sizes": [(height, width)], "pixel_values": self._tile}, 0)
        )

    def pixels(self, image: Image) -> ImagePixels:
        return ImagePixels(self.process([image])["pixel_values"][0], (image.height, image.width))


class LlavaNext(Llava):
    image_inputs = LlavaNextImageInputs
    projector = ("multi_modal_projector", "image_newline")

    def arguments(self, images: Sequence[ImagePixels]) -> dict[str, torch.Tensor]:
        return {"pixel_values": joined(images), "image_sizes": torch.tensor([image.size for image in images])}

    def project(self, model: Any, features: torch.Tensor, images: Sequence[ImagePixels]) -> torch.Tensor:
        by_image = model.multi_modal_projector(features).split([len(image.values) for image in images])
        sizes, strategy = torch.tensor([image.size for image in images]), model.config.vision_feature_select_strategy
        return torch.cat(model.pack_image_features(by_image, sizes, strategy, model.image_newline)[0])

    def image_tokens(self, config: Any) -> int:
        return max(_most_tokens(config, each) for each in config.image_grid_pinpoints)

    def fit_shrunken(self, config: Any) -> None:
        super().fit_shrunken(config)
        tile = config.vision_config.image_size
        config.image_grid_pinpoints = [[tile, 2 * tile], [2 * tile, tile]]

    def sample_image(self, config: Any, index: int) -> tuple[ImagePixels, int]:
        height, width = config.image_grid_pinpoints[index % len(config.image_grid_pinpoints)]
        tiles = 1 + height * width // config.vision_config.image_size**2
        return ImagePixels(random_tiles(tiles, config), (height, width)), _most_tokens(config, (height, width))


def _most_tokens(config: Any, grid: Sequence[int]) -> int:
    """Returns the tokens of an image that fills this grid, which is given in pixels."""
    tile, patch = config.vision_config.image_size, config.vision_config.patch_size
    rows, columns = (side // tile * (tile // patch) for side in grid)
    return int(tokens_per_tile(config) + rows * (columns + 1))


FAMILY = LlavaNext()
