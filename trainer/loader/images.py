"""Decodes rows' images, and picks those whose features are worth keeping."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from PIL.Image import Image

from core.data.examples import Examples
from core.data.image_store import load_image
from core.data.rows import StoredImage
from trainer.batching.pixels import ImagePixels
from trainer.models.pretrained import Pretrained
from trainer.models.stacks.current import STACK

MIN_COST_TO_KEEP = 0.25
"""In `cost_of_image_token`, which is 0.015 for LLaVA-1.5-7B and 3.8 for SmolVLM-256M."""


class Images:
    def __init__(self, store: Path, pretrained: Pretrained, splits: Iterable[Examples], may_keep: bool) -> None:
        self._store, self._pretrained = store, pretrained
        is_worth_it = STACK.can_keep_features and pretrained.cost_of_image_token >= MIN_COST_TO_KEEP
        scanned = splits if may_keep and is_worth_it else ()
        uses = Counter(image.sha256 for each in scanned for at in range(len(each)) for image in each.row(at).images)
        self._repeated = {name for name, count in uses.items() if count > 1}

    def load(self, image: StoredImage) -> Image:
        return load_image(self._store, image)

    def of_rows(self, rows: Sequence[Sequence[StoredImage]]) -> list[list[ImagePixels]]:
        """Decodes each distinct image once. Rows that have it get the same object."""
        distinct = {image.sha256: image for row in rows for image in row}
        pixels = {name: self._pixels(image) for name, image in distinct.items()}
        return [[each for image in row for each in pixels[image.sha256]] for row in rows]

    def _pixels(self, image: StoredImage) -> list[ImagePixels]:
        kept_as = image.sha256 if image.sha256 in self._repeated else None
        return [replace(each, kept_as=kept_as) for each in self._pretrained.pixels([self.load(image)])]
