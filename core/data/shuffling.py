"""A seeded shuffle that gives the same order in every version of Python."""

import random


def shuffled(count: int, seed: str) -> list[int]:
    # Python keeps random() stable across versions, but not shuffle() or sample().
    generator = random.Random(seed)
    keys = [generator.random() for _ in range(count)]
    return sorted(range(count), key=keys.__getitem__)
