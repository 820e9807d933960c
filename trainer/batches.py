"""Turns rows into packs, with their pictures decoded ahead of the step that needs them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from trainer.backbones.family import Family
from trainer.data.examples import Examples
from trainer.data.images import load_image
from trainer.data.pairs import Labels
from trainer.packing import Pack, idle_pack, pack_rows

Item = TypeVar("Item")
Made = TypeVar("Made")


@dataclass(frozen=True)
class MicroBatch:
    pack: Pack
    labels: list[Labels]


@dataclass(frozen=True)
class Batcher:
    examples: Examples
    family: Family
    image_store: Path

    def micro_batch(self, rows: Sequence[int]) -> MicroBatch:
        if not rows:
            return MicroBatch(idle_pack(), [])
        examples = [self.examples[row] for row in rows]
        images = [load_image(self.image_store, image) for example in examples for image in example.images]
        sequences = [example.sequences for example in examples]
        pack = pack_rows(sequences, self.family.image_token_id, self.family.pixels(images))
        return MicroBatch(pack, [example.labels for example in examples])


def one_ahead(make: Callable[[Item], Made], items: Iterable[Item]) -> Iterator[tuple[Item, Made]]:
    """Each item with what `make` makes of it. The next is made in a thread while this one is used."""
    with ThreadPoolExecutor(1) as pool:
        waiting: tuple[Item, Future[Made]] | None = None
        for item in items:
            ready, waiting = waiting, (item, pool.submit(make, item))
            if ready:
                yield ready[0], ready[1].result()
        if waiting:
            yield waiting[0], waiting[1].result()
