"""Finds the first tokens of a row that an earlier row of its pack has computed, such as a system prompt or an image."""

from collections.abc import Hashable, Sequence
from itertools import groupby

from core.data.examples import Span

MIN_BORROWED = 8
"""Fewer tokens save less than it costs to attend to them apart."""


class PrefixTree:
    def __init__(self) -> None:
        self._nodes: dict[tuple[int, Hashable], tuple[int, int]] = {}
        """From a node and a token to the next node, and the first row that reached it."""
        self._places: list[list[int]] = []
        """For each row, where the tokens of its prefix are in the pack."""

    def add(self, prefix: Sequence[int], image_spans: Sequence[Span], images: Hashable, start: int) -> list[int]:
        """Adds a row whose own tokens will start at `start`, and returns the places of those that it borrows.

        `images` identifies all its images. It borrows all of them or none, as a model takes its images whole.
        """
        row, node, lenders = len(self._places), 0, []
        first_image, after_images = (image_spans[0][0], image_spans[-1][1]) if image_spans else (-1, 0)
        for at, token in enumerate(prefix):
            step = node, (token, images) if at == first_image else token
            node, lender = self._nodes.setdefault(step, (len(self._nodes) + 1, row))
            lenders += [lender] if lender != row else []
        count = first_image if first_image < len(lenders) < after_images else len(lenders)
        borrowed = self._places[lenders[count - 1]][:count] if count >= MIN_BORROWED else []
        self._places.append([*borrowed, *range(start, start + len(prefix) - len(borrowed))])
        return borrowed


def spans_of(places: Sequence[int]) -> tuple[Span, ...]:
    """Returns the runs of consecutive places."""
    runs = ([place for _, place in run] for _, run in groupby(enumerate(places), lambda each: each[1] - each[0]))
    return tuple((run[0], run[-1] + 1) for run in runs)
