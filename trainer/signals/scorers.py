"""The signals that scorers give: each one's own score, or their ensemble's."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import torch

from core.protocol.job import RankJob, Scoring
from core.protocol.scores import combine
from core.rows.images import ImageProblem
from core.rows.sample import Sample, Turns
from trainer.batching.pixels import ImagePixels
from trainer.engine.parking import Parking, parkable
from trainer.models.row_scorer import RowScorer, Tokenized
from trainer.signals.signal import LoadImage, Scores, Signal

Pixels = Callable[[], list[ImagePixels]]
"""Decodes a row's images for one scorer, the first time that it is called."""


@dataclass(frozen=True)
class TokenizedRow:
    """Each scorer has tokens and pixels of its own, under its name."""

    sample: Sample
    pixels: Mapping[str, Pixels]
    tokenized: Mapping[str, Tokenized]


class Scorers(Signal[TokenizedRow]):
    """Gives each scorer's raw score under its name."""

    def __init__(self, members: Iterable[tuple[str, RowScorer]], device: torch.device, parks: bool = False) -> None:
        """With `parks`, each is parked before the next is taken, so the device never holds two."""
        self._members, self._parkings = dict[str, RowScorer](), dict[str, Parking]()
        for name, member in members:
            self._members[name] = member
            self._parkings[name] = Parking(parkable(member.network) if parks else [], device)

    @property
    def names(self) -> list[str]:
        return list(self._members)

    def prepare(self, sample: Sample, load: LoadImage) -> TokenizedRow:
        pixels = self._lazy_pixels(sample, load)
        if not sample.responses:
            for decode in pixels.values():
                with suppress(ImageProblem):  # it becomes the reason of each response, once there are some
                    decode()
        return self._tokenize(sample, pixels)

    def with_responses(self, row: TokenizedRow, responses: Sequence[Turns]) -> TokenizedRow:
        return self._tokenize(row.sample.model_copy(update={"responses": tuple(responses)}), row.pixels)

    def score(self, rows: Sequence[TokenizedRow], on_progress: Callable[[], None]) -> list[Scores]:
        found: list[Scores] = [{} for _ in rows]
        for name, member in self._members.items():
            with self._parkings[name].on_device():
                by_row = member.score([row.tokenized[name] for row in rows], on_progress)
            for scores, scored in zip(found, by_row, strict=True):
                scores[name] = scored
        return found

    def _lazy_pixels(self, sample: Sample, load: LoadImage) -> dict[str, Pixels]:
        return {name: cache(partial(member.pixels, sample, load)) for name, member in self._members.items()}

    def _tokenize(self, sample: Sample, pixels: Mapping[str, Pixels]) -> TokenizedRow:
        tokenized = {name: member.tokenize(sample, pixels[name]) for name, member in self._members.items()}
        return TokenizedRow(sample, pixels, tokenized)


class EnsembleSignal(Signal[TokenizedRow]):
    """Gives one score, which combines its members' as the `score` command does."""

    def __init__(self, name: str, members: Scorers, scoring: Scoring) -> None:
        self._name, self._members, self._scoring = name, members, scoring

    @property
    def names(self) -> list[str]:
        return [self._name]

    def prepare(self, sample: Sample, load: LoadImage) -> TokenizedRow:
        return self._members.prepare(sample, load)

    def with_responses(self, row: TokenizedRow, responses: Sequence[Turns]) -> TokenizedRow:
        return self._members.with_responses(row, responses)

    def score(self, rows: Sequence[TokenizedRow], on_progress: Callable[[], None]) -> list[Scores]:
        scoring = self._scoring
        return [
            {self._name: combine(row.sample, list(scores.values()), scoring.members, scoring.ensemble)}
            for row, scores in zip(rows, self._members.score(rows, on_progress), strict=True)
        ]


def load_members(
    job: RankJob, scoring: Scoring, folders: Mapping[int, Path], device: torch.device, note: Callable[[str], None]
) -> Iterator[tuple[str, RowScorer]]:
    """Loads the members of `scoring` at these indices, one at a time. Each is named after its folder."""
    for index, folder in folders.items():
        yield folder.name, RowScorer(job, scoring, index, folder, device, note)
