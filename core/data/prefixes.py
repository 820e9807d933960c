"""The prefix that a row's sequences share, and the row's length when that is computed once."""

from collections.abc import Sequence


def shared_prefix_length(sequences: Sequence[Sequence[int]]) -> int:
    """Returns the length of the shared prefix. It never includes a sequence's last token, which is the one scored."""
    limit = min(map(len, sequences)) - 1
    return min(limit, common_length(min(sequences), max(sequences)))  # type: ignore[type-var]


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    differing = (position for position, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differing, min(len(first), len(second)))


def packed_length(sequences: Sequence[Sequence[int]], shares_prefix: bool = True) -> int:
    """Returns the number of tokens that are computed for a row. A shared prefix is computed only once."""
    return sum(map(len, sequences)) - shares_prefix * (len(sequences) - 1) * shared_prefix_length(sequences)
