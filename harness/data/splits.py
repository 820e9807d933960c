"""Chooses the held-out rows, and subsamples a split. Neither choice depends on the training seed."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence

from core.base.errors import BadInput
from core.data.shuffling import shuffled
from harness.data.audit import RowSummary


def sample(rows: Sequence[int], limit: int | None) -> Sequence[int]:
    """Returns a fixed random sample of at most `limit` rows, in file order."""
    return rows if limit is None else [rows[index] for index in sorted(shuffled(len(rows), "limit")[:limit])]


def hold_out(rows: Sequence[RowSummary], fraction: float) -> tuple[list[int], list[int]]:
    """Returns the train and held-out indices. Rows that share an image, or a text-only prompt, stay on one side."""
    groups = _groups(rows) if fraction else {}
    if len(groups) == 1:
        raise BadInput(
            "no rows can be held out, because all have the same prompt or image.",
            "Set data.eval, or data.eval_fraction=0 to train with no evaluation.",
        )
    held: set[int] = set()
    for group in sorted(groups)[:-1]:
        if len(held) >= fraction * len(rows):
            break
        held.update(groups[group])
    return [index for index in range(len(rows)) if index not in held], sorted(held)


def _groups(rows: Sequence[RowSummary]) -> dict[bytes, list[int]]:
    """Groups the row indices by image, or by prompt for text-only rows.

    A row with several images merges their groups (union-find). The merged group gets the lowest of their keys.
    """
    leaders: dict[bytes, bytes] = {}

    def leader_of(key: bytes) -> bytes:
        while (above := leaders.get(key, key)) != key:
            leaders[key] = leaders.get(above, above)
            key = above
        return key

    keys = {}
    for index, row in enumerate(rows):
        if not row.is_broken:
            own = [leader_of(hashlib.sha256(image.sha256.encode()).digest()) for image in row.images] or [row.prompt]
            keys[index] = min(own)
            leaders.update((key, keys[index]) for key in own if key != keys[index])
    groups = defaultdict(list)
    for index, key in keys.items():
        groups[leader_of(key)].append(index)
    return groups
