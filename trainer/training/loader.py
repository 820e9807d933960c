"""Reads the tokenized rows or prompts, decodes their images, and gives this rank its part of each batch."""

import math
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from PIL.Image import Image

from core.recipe.schema import Recipe
from core.rows.balancing import HELD_OUT_CHUNK, fill_in_order, micro_batches, minibatches_of
from core.rows.examples import Examples
from core.rows.images import STORE_NAME, load_image
from core.rows.sample import SPLITS, Sample, Split, StoredImage
from core.rows.schedule import Schedule
from trainer.batching.batches import Batch, MicroBatch, Prompt, PromptBatch, Rows, prefetch
from trainer.batching.packing import idle_pack, pack_rows
from trainer.batching.pixels import ImagePixels
from trainer.models.pretrained import Pretrained
from trainer.runtime.ranks import Ranks

MIN_COST_TO_KEEP = 0.25
"""In `cost_of_image_token`, which is 0.015 for LLaVA-1.5-7B and 3.8 for SmolVLM-256M."""


class Images:
    """Decodes rows' images, and picks those whose features are worth keeping."""

    def __init__(self, store: Path, pretrained: Pretrained, splits: Iterable[Examples], may_keep: bool) -> None:
        self._store, self._pretrained = store, pretrained
        is_worth_it = pretrained.can_keep_features and pretrained.cost_of_image_token >= MIN_COST_TO_KEEP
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


class Loader:
    """Implements `Batches`: it packs the tokenized rows into this rank's micro-batches."""

    def __init__(self, inputs: Path, pretrained: Pretrained, recipe: Recipe, ranks: Ranks, prefix: str = "") -> None:
        """`prefix` is what the names of its two input folders, tokens and data, begin with."""
        self.examples = {split: Examples(inputs / f"{prefix}tokens" / f"{split}.arrow") for split in SPLITS}
        self.schedule = Schedule(recipe, len(self.examples["train"]))
        store, may_share = inputs / f"{prefix}data" / STORE_NAME, recipe.compute.share_across_rows
        self._images = Images(store, pretrained, self.examples.values(), may_share)
        self._across_rows = may_share and pretrained.computation.shares_prefix
        self._pretrained, self._ranks, self._max_tokens = pretrained, ranks, recipe.compute.max_tokens

    def of_steps(self, steps: Iterable[int]) -> Iterator[tuple[int, Batch]]:
        return prefetch(self.training_batch, steps)

    def held_out(self) -> Batch:
        # With no gradients to sum, the ranks may get unequal numbers of micro-batches.
        lengths = self.examples["eval"].packed_lengths
        own = fill_in_order(lengths, self._max_tokens)[self._ranks.rank :: self._ranks.count]
        built = (batch for _, batch in prefetch(partial(self.micro_batch, "eval"), own))
        return Batch(self._rows("eval", range(len(lengths))), built)

    def training_batch(self, step: int) -> Batch:
        rows, examples = self.schedule.rows_of(step), self.examples["train"]
        by_rank = micro_batches(rows, examples.packed_lengths, examples.costs, self._ranks.count, self._max_tokens)
        return Batch(self._rows("train", rows), [self.micro_batch("train", own) for own in by_rank[self._ranks.rank]])

    def micro_batch(self, split: Split, indices: Sequence[int]) -> MicroBatch:
        examples = [self.examples[split][index] for index in indices]
        rows = Rows(split, indices, [example.labels for example in examples])
        if not examples:
            return MicroBatch(rows, idle_pack())
        images = self._images.of_rows([example.images for example in examples])
        sequences = [example.sequences for example in examples]
        targets = [spans for example in examples for spans in example.targets]
        pack = pack_rows(sequences, self._pretrained.chat.image_token_id, images, targets, self._across_rows)
        return MicroBatch(rows, pack)

    def _rows(self, split: Split, indices: Sequence[int]) -> Rows:
        return Rows(split, indices, [self.examples[split].row(index).labels for index in indices])


class PromptLoader(Loader):
    """Divides the prompts of an RL run among the ranks."""

    def __init__(self, inputs: Path, pretrained: Pretrained, recipe: Recipe, ranks: Ranks) -> None:
        super().__init__(inputs, pretrained, recipe, ranks)
        self._rl, self._load = recipe.rl, self._images.load
        self._response_tokens = (recipe.generation.responses or 1) * recipe.generation.max_new_tokens
        sft = recipe.changed("train", batch_rows=math.ceil(recipe.train.batch_rows / recipe.rl.minibatches))
        self._sft = Loader(inputs, pretrained, sft, ranks, "sft-") if recipe.data.sft else None

    def held_out(self) -> PromptBatch:
        rows = range(len(self.examples["eval"]))
        own = rows[self._ranks.rank :: self._ranks.count]
        chunks = [own[start : start + HELD_OUT_CHUNK] for start in range(0, len(own), HELD_OUT_CHUNK)]
        prompts = (chunk for _, chunk in prefetch(partial(self._prompts, "eval"), chunks))
        return PromptBatch(self._rows("eval", rows), (), 0, prompts, self._load)

    def training_batch(self, step: int) -> PromptBatch:
        """A rank generates, scores and trains on the same prompts, so each minibatch is balanced on its own."""
        rows, examples, ranks = self.schedule.rows_of(step), self.examples["train"], self._ranks
        prompts = []
        for minibatch in minibatches_of(rows, self._rl.minibatches):
            costs = [examples.costs[row] + self._response_tokens for row in minibatch]
            (own,) = micro_batches(range(len(costs)), costs, costs, ranks.count, sys.maxsize)[ranks.rank]
            prompts.append(self._prompts("train", [minibatch[index] for index in own]))
        first = (step - 1) * self._rl.epochs * self._rl.minibatches + 1
        updates = range(first, first + self._rl.epochs * len(prompts))
        sft = list(map(self._sft.training_batch, updates)) if self._sft else []
        return PromptBatch(self._rows("train", rows), (), step, prompts, self._load, sft)

    def _prompts(self, split: Split, rows: Sequence[int]) -> list[Prompt]:
        prompts, examples = [], [self.examples[split][row] for row in rows]
        images = self._images.of_rows([example.images for example in examples])
        for row, example, pixels in zip(rows, examples, images, strict=True):
            kept = {name: getattr(example, name) for name in ("file", "number", "images", "columns", "is_chat")}
            sample = Sample(**kept, prompt=example.prompt, responses=())
            prompts.append(Prompt(row, sample, example.sequences[0], pixels))
        return prompts
