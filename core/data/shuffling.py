"""A seeded shuffle that gives the same order in every version of Python."""

import random
from collections.abc import Iterator
from itertools import islice


def sort_keys(seed: str) -> Iterator[float]:
    # Python keeps random() stable across versions, but not shuffle() or sample().
    return iter(random.Random(seed).random, None)


def shuffled(count: int, seed: str) -> list[int]:
    keys = list(islice(sort_keys(seed), count))
    return sorted(range(count), key=keys.__getitem__)
