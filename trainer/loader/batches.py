"""Turns rows into packs, with their images decoded ahead of the step that needs them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import torch

from core.data.balancing import micro_batches
from core.data.examples import Examples
from core.data.images import load_image
from core.data.rows import Labels
from trainer.batching.packing import Pack, idle_pack, pack_rows
from trainer.models.family import Family
from trainer.runtime.ranks import Ranks

Item = TypeVar("Item")
Made = TypeVar("Made")


@dataclass(frozen=True)
class MicroBatch:
    rows: Sequence[int]
    pack: Pack
    labels: list[Labels]


@dataclass(frozen=True)
class Batcher:
    examples: Examples
    family: Family
    image_store: Path
    reference: dict[int, tuple[float, ...]] = field(default_factory=dict)
    """For DPO: each row's log-probabilities under the reference."""

    def labels(self, row: int) -> Labels:
        labels = self.examples.row(row).labels
        return labels.model_copy(update={"reference": self.reference[row]}) if row in self.reference else labels

    def micro_batch(self, rows: Sequence[int]) -> MicroBatch:
        if not rows:
            return MicroBatch(rows, idle_pack(), [])
        examples = [self.examples[row] for row in rows]
        images = [load_image(self.image_store, image) for example in examples for image in example.images]
        sequences = [example.sequences for example in examples]
        targets = [spans for example in examples for spans in example.targets]
        pack = pack_rows(sequences, self.family.image_token_id, self.family.pixels(images), targets)
        return MicroBatch(rows, pack, [self.labels(row) for row in rows])

    def shard_of_update(self, rows: Sequence[int], ranks: Ranks, max_tokens: int) -> list[MicroBatch]:
        dealt = micro_batches(rows, self.examples.packed_lengths, self.examples.costs, ranks.count, max_tokens)
        return [self.micro_batch(own) for own in dealt[ranks.rank]]


class Outputs:
    """Collects the number of every sequence of some rows, from whichever rank computes it."""

    def __init__(self, rows: Sequence[int], labels: Sequence[Labels], ranks: Ranks) -> None:
        self._sizes = {row: len(each.ranks) for row, each in zip(rows, labels, strict=True)}
        self._own: dict[int, torch.Tensor] = {}
        self._ranks = ranks

    def add(self, batch: MicroBatch, outputs: torch.Tensor) -> None:
        self._own.update(zip(batch.rows, outputs.detach().split([self._sizes[row] for row in batch.rows]), strict=True))

    def gathered(self) -> torch.Tensor:
        """Row after row, on the CPU. Every rank must call it."""
        zeros = torch.zeros(max(self._sizes.values()), device=self._ranks.device)
        return self._ranks.sum(torch.cat([self._own.get(row, zeros[:size]) for row, size in self._sizes.items()]))

    def by_row(self, gathered: torch.Tensor) -> dict[int, tuple[float, ...]]:
        pieces = gathered.split(list(self._sizes.values()))
        return {row: tuple(piece.tolist()) for row, piece in zip(self._sizes, pieces, strict=True)}


def prefetch(make: Callable[[Item], Made], items: Iterable[Item]) -> Iterator[tuple[Item, Made]]:
    """Each item with what `make` makes of it. The next is made in a thread while this one is used."""
    with ThreadPoolExecutor(1) as pool:
        waiting: tuple[Item, Future[Made]] | None = None
        for item in items:
            ready, waiting = waiting, (item, pool.submit(make, item))
            if ready:
                yield ready[0], ready[1].result()
        if waiting:
            yield waiting[0], waiting[1].result()
