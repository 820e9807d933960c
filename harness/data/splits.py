"""Chooses the held-out rows, and samples and weighs a split. No choice depends on the training seed."""

import heapq
import math
from collections.abc import Collection

from core.base.errors import BadInput
from core.data.rows import Split
from core.data.shuffling import sort_keys
from harness.data.row_index import RowIndex, side_of_image

OF_PART = "data_set = ? AND split = ? AND copies > 0"


def sample(index: RowIndex, data_set: str, split: Split, limit: int | None) -> None:
    """Keeps a fixed random sample of at most `limit` rows."""
    if limit is not None:
        kept = _drawn(index, OF_PART, (data_set, split), limit, "limit")
        index.query(f"UPDATE rows SET copies = 0 WHERE {OF_PART}", data_set, split)
        index.update("copies = 1", kept)


def weigh(index: RowIndex, data_set: str, weight: float) -> None:
    """Gives each training row its copies. The fraction of a weight goes to a fixed random sample of them."""
    usable, part = f"{OF_PART} AND state = 'kept'", (data_set, "train")
    if weight != 1:
        whole, count = math.floor(weight), index.count(usable, *part)
        favoured = _drawn(index, usable, part, max(round((weight - whole) * count), int(not whole)), "weight")
        index.query(f"UPDATE rows SET copies = ? WHERE {usable}", whole, *part)
        index.update("copies = copies + 1", favoured)


def _drawn(index: RowIndex, condition: str, values: tuple[str, ...], count: int, seed: str) -> list[tuple[int]]:
    rows = index.query(f"SELECT id FROM rows WHERE {condition} ORDER BY id", *values)
    return [row for _, row in heapq.nsmallest(count, zip(sort_keys(seed), rows, strict=False))]


def drop_repeated_prompts(index: RowIndex, data_set: str, split: Split) -> int:
    """Returns how many rows repeat an earlier prompt. The same question about another image is another prompt."""
    own = f"{OF_PART} AND state = 'kept'"
    repeats = (
        f"UPDATE rows SET copies = 0 WHERE {own} AND id NOT IN (SELECT min(id) FROM rows WHERE {own} GROUP BY prompt)"
    )
    return index.query(repeats, data_set, split, data_set, split).rowcount


def hold_out(index: RowIndex, data_sets: Collection[str], fraction: float) -> None:
    """Holds out part of each of these sets. Rows that share an image, or a text-only prompt, stay on one side."""
    if not (fraction and data_sets):
        return
    among = f"data_set IN ({', '.join('?' * len(data_sets))})"
    _join_sides(index, among, data_sets)
    for name in data_sets:
        wanted, held, last, seen = fraction * index.count("data_set = ? AND state != 'out'", name), 0, None, 0
        sides = "SELECT side, count(*) FROM rows WHERE data_set = ? AND state = 'kept' GROUP BY side ORDER BY side"
        # A side is taken only once the next has been seen, so that one is left to train on.
        before = None
        for side, count in index.query(sides, name):
            last, seen = before, seen + 1
            if held >= wanted:
                break
            before, held = side, held + count
        if seen == 1:
            whose = f" of {name}" if len(data_sets) > 1 else ""
            raise BadInput(
                f"no rows{whose} can be held out, because all have the same prompt or image.",
                "Set data.eval, or data.eval_fraction=0 to train with no evaluation.",
            )
        own = "SELECT side FROM rows WHERE data_set = ? AND state = 'kept' AND side <= ?"
        index.query(f"UPDATE rows SET split = 'eval' WHERE {among} AND side IN ({own})", *data_sets, name, last)


def _join_sides(index: RowIndex, among: str, data_sets: Collection[str]) -> None:
    """A row with several images joins their sides (union-find). The joined side gets the lowest of their keys."""
    leaders: dict[str, str] = {}

    def leader_of(key: str) -> str:
        while (above := leaders.get(key, key)) != key:
            leaders[key] = leaders.get(above, above)
            key = above
        return key

    for (images,) in index.query(f"SELECT images FROM rows WHERE {among} AND images LIKE '% %'", *data_sets):
        own = [leader_of(side_of_image(image)) for image in images.split()]
        leaders.update((key, min(own)) for key in own if key != min(own))
    rows = index.query(f"SELECT side, id FROM rows WHERE {among} AND images != ''", *data_sets) if leaders else ()
    index.update("side = ?", [(leader_of(side), row) for side, row in rows if side in leaders])
