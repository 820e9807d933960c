"""Deals a batch's rows out to ranks and micro-batches. Every rank works out the same answer."""

import heapq
import math
from collections.abc import Sequence


def micro_batches(
    rows: Sequence[int], lengths: Sequence[int], costs: Sequence[int], ranks: int, max_tokens: int
) -> list[list[list[int]]]:
    """For each rank, its micro-batches of rows, alike in cost and each within `max_tokens`.

    ZeRO-2 reduces gradients in every backward pass, so all ranks get equally many, some perhaps empty,
    and as few as fit.
    """
    dearest_first = sorted(rows, key=lambda row: -costs[row])
    tokens = sum(min(lengths[row], max_tokens) for row in rows)
    rounds = max(1, math.ceil(tokens / (ranks * max_tokens)))
    while True:
        bins = _deal(dearest_first, costs, ranks * rounds)
        if all(len(each) == 1 or sum(lengths[row] for row in each) <= max_tokens for each in bins):
            return [bins[rank::ranks] for rank in range(ranks)]
        rounds += 1


def _deal(dearest_first: list[int], costs: Sequence[int], count: int) -> list[list[int]]:
    """Each row goes to the lightest bin. Heaviest bins come first, so that a round's bins are alike."""
    bins: list[tuple[int, int, list[int]]] = [(0, index, []) for index in range(count)]
    for row in dearest_first:
        load, index, members = bins[0]
        members.append(row)
        heapq.heapreplace(bins, (load + costs[row], index, members))
    return [members for _, _, members in sorted(bins, key=lambda each: (-each[0], each[1]))]


def fill_in_order(lengths: Sequence[int], max_tokens: int) -> list[list[int]]:
    """Micro-batches for evaluation, which do not depend on the number of ranks."""
    batches: list[list[int]] = []
    room = 0
    for row, length in enumerate(lengths):
        if length > room:
            batches.append([])
            room = max_tokens
        batches[-1].append(row)
        room -= length
    return batches
