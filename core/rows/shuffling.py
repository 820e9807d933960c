"""A seeded shuffle. It is apart from the schedule, so that staged rows do not depend on the learning rate's code."""

import random
from collections.abc import Iterator
from itertools import islice


def sort_keys(seed: str) -> Iterator[float]:
    # Python keeps random() stable across versions, but not shuffle() or sample().
    return iter(random.Random(seed).random, None)


def shuffled(count: int, seed: str) -> list[int]:
    """Returns the numbers below `count`, in an order that is the same in every version of Python."""
    keys = list(islice(sort_keys(seed), count))
    return sorted(range(count), key=keys.__getitem__)
