"""How ZeRO-2 partitions the trainable parameters across the ranks."""

import math
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate

from core.architectures.shape import Shape
from core.data.balancing import fill_in_order


@dataclass(frozen=True)
class Partitions:
    """Partition sizes, in elements rather than bytes."""

    sizes: tuple[int, ...]
    """For each parameter group, the size of one rank's partition."""
    gradients: tuple[int, ...]
    """For each rank, the gradients it keeps: all of every parameter that overlaps one of its partitions."""


@lru_cache
def partition(shape: Shape, group_elements: int, ranks: int) -> Partitions:
    vectors = shape.trainable - sum(shape.matrices)  # small enough to count in full on every rank
    sizes, gradients = [vectors] if vectors else [], [vectors] * ranks
    for members in fill_in_order(shape.matrices, group_elements):
        group = [shape.matrices[index] for index in members]
        size = 2 * math.ceil(sum(group) / (2 * ranks))  # ZeRO aligns each partition to two elements
        sizes.append(size)
        for elements, end in zip(group, accumulate(group), strict=True):
            for rank in range((end - elements) // size, (end - 1) // size + 1):
                gradients[rank] += elements
    return Partitions(tuple(sizes), tuple(gradients))
