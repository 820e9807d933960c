"""The batches that the loader gives to an algorithm."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Protocol, TypeVar

from PIL.Image import Image

from core.rows.sample import Labels, Sample, Split, StoredImage
from trainer.batching.packing import Pack
from trainer.batching.pixels import ImagePixels

Item = TypeVar("Item")
Made = TypeVar("Made")


@dataclass(frozen=True)
class Rows:
    split: Split
    indices: Sequence[int]
    """Each row's position in its split."""
    labels: Sequence[Labels]


@dataclass(frozen=True)
class MicroBatch:
    """The rows of one forward pass."""

    rows: Rows
    pack: Pack


@dataclass(frozen=True)
class Batch:
    rows: Rows
    """The rows of the global batch, over all ranks."""
    micro_batches: Iterable[MicroBatch]
    """This rank's micro-batches. In training, every rank has the same number, and some may be empty."""


@dataclass(frozen=True)
class Prompt:
    row: int
    """Its position in its split."""
    sample: Sample
    tokens: list[int]
    pixels: Sequence[ImagePixels]
    """The tokens and the pixels are the policy's. A scorer makes its own from `sample`."""


@dataclass(frozen=True)
class PromptBatch(Batch):
    """A batch for RL. It has no micro-batches, as those are packed once the responses exist."""

    step: int
    """0 for the held-out rows."""
    prompts: Iterable[Sequence[Prompt]]
    """This rank's prompts: in training those of each minibatch, and otherwise in chunks that are built lazily."""
    load_image: Callable[[StoredImage], Image]
    sft: Sequence[Batch] = ()
    """With `data.sft`, a batch of example responses for each of the step's updates."""


class Batches(Protocol):
    def of_steps(self, steps: Iterable[int]) -> Iterator[tuple[int, Batch]]:
        """Yields each of these steps with its training batch."""

    def held_out(self) -> Batch:
        """Returns all the held-out rows as one batch. Its micro-batches are built lazily, and can be iterated once."""


def prefetch(make: Callable[[Item], Made], items: Iterable[Item]) -> Iterator[tuple[Item, Made]]:
    """Yields `(item, make(item))` for each item. A thread makes the next while the caller works on this one."""
    with ThreadPoolExecutor(1) as pool:
        waiting: tuple[Item, Future[Made]] | None = None
        for item in items:
            ready, waiting = waiting, (item, pool.submit(make, item))
            if ready:
                yield ready[0], ready[1].result()
        if waiting:
            yield waiting[0], waiting[1].result()
