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
    """Those of all ranks."""
    micro_batches: Iterable[MicroBatch]
    """Those of this rank. In training every rank has equally many, and some may be empty."""


class Batches(Protocol):
    def of_steps(self, steps: Iterable[int]) -> Iterator[tuple[int, Batch]]:
        """Each of these steps with its training batch."""

    def held_out(self) -> Batch:
        """All the held-out rows. Their micro-batches are built as they are used, and can be read once."""
