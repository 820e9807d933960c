"""The batches that the loader gives to an algorithm."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from core.data.rows import Labels, Split
from trainer.batching.packing import Pack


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


class Batches(Protocol):
    def of_steps(self, steps: Iterable[int]) -> Iterator[tuple[int, Batch]]:
        """Yields each of these steps with its training batch."""

    def held_out(self) -> Batch:
        """Returns all the held-out rows as one batch. Its micro-batches are built lazily, and can be iterated once."""
