"""Reads the tokenized prompts of an RL run, and divides them among the ranks."""

import math
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from core.data.balancing import HELD_OUT_CHUNK, micro_batches, minibatches_of
from core.data.rows import Sample, Split
from core.recipe.schema import Recipe
from trainer.batching.batches import Prompt, PromptBatch
from trainer.batching.prefetch import prefetch
from trainer.loader.loader import Loader
from trainer.models.pretrained import Pretrained
from trainer.runtime.ranks import Ranks


class PromptLoader(Loader):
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
            sample = Sample(
                file=example.file, number=example.number, images=example.images, prompt=example.prompt, responses=()
            )
            prompts.append(Prompt(row, sample, example.sequences[0], pixels))
        return prompts
