"""Reads the tokenized rows, decodes their images, and packs them into this rank's micro-batches."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

from core.data.balancing import fill_in_order, micro_batches
from core.data.examples import Examples
from core.data.image_store import STORE_NAME
from core.data.rows import SPLITS, Split
from core.data.schedule import Schedule
from core.recipe.schema import Recipe
from trainer.batching.batches import Batch, MicroBatch, Rows
from trainer.batching.packing import idle_pack, pack_rows
from trainer.batching.prefetch import prefetch
from trainer.loader.images import Images
from trainer.models.pretrained import Pretrained
from trainer.runtime.ranks import Ranks


class Loader:
    """Implements `Batches`."""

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
        # A forward pass needs no other rank, so the ranks may get unequal numbers of micro-batches.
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
