"""The interface of anything that scores responses."""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

from PIL.Image import Image

from core.protocol.scores import Scored
from core.rows.sample import Sample, StoredImage, Turns

Scores = dict[str, Scored]
"""One row's scores, under each of a signal's names."""
LoadImage = Callable[[StoredImage], Image]
Prepared = TypeVar("Prepared")
"""A row in the form that one signal scores. Nothing else looks inside it."""


class Signal(Protocol[Prepared]):
    """Turns rows into named scores. The host's work comes first, so that another thread can do it ahead of time."""

    @property
    def names(self) -> Sequence[str]: ...

    def prepare(self, sample: Sample, load: LoadImage) -> Prepared:
        """Does the work that needs no device. Given a prompt with no responses, it does all that they will share."""

    def with_responses(self, row: Prepared, responses: Sequence[Turns]) -> Prepared:
        """Prepares these responses to a prepared row's prompt."""

    def score(self, rows: Sequence[Prepared], on_progress: Callable[[], None]) -> list[Scores]:
        """A response that cannot be scored gets no score, and a reason."""
