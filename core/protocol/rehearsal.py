"""What the harness asks to have rehearsed, and what it is told. Free of torch."""

from typing import Any, Literal

from pydantic import BaseModel

from core.base.documents import Document

Use = Literal["weights", "optimizer", "gradients", "activations", "temporary", "images"]


class RowSize(BaseModel, frozen=True):
    """All that memory depends on in a row. The lengths are in tokens."""

    prefix: int
    suffixes: tuple[int, ...]
    predicted: tuple[int, ...] = ()
    """For a policy: how many tokens of each sequence are predicted."""
    image_tokens: int = 0

    @property
    def tokens(self) -> int:
        return self.prefix + sum(self.suffixes)

    def scaled_to(self, tokens: int) -> "RowSize":
        """A row of that length, with the same images and its text in the same proportions."""
        text = max(tokens - self.image_tokens, len(self.suffixes) + 1)
        suffixes = tuple(max(1, own * text // (self.tokens - self.image_tokens)) for own in self.suffixes)
        prefix = self.image_tokens + max(1, text - sum(suffixes))
        return RowSize(prefix=prefix, suffixes=suffixes, predicted=suffixes, image_tokens=self.image_tokens)


Passes = list[list[RowSize]]


class Rehearsal(BaseModel):
    config: dict[str, Any]
    tokens_per_tile: int
    ranks: int
    rows_in_memory: int
    """A rank keeps the decoded images of its rows for this update and the next."""
    passes: dict[int, Passes]
    """The passes of one update, for each rank that is to be rehearsed."""


class RankUsage(BaseModel):
    rank: int
    at_peak: dict[Use, int]
    """The bytes of the tensors that are alive on the device, when there are the most."""
    host_bytes: int
    """The peak of what a GPU's rank keeps in host memory while it trains."""
    sent_in_pass: int
    sent_in_step: int

    @property
    def peak_bytes(self) -> int:
        return sum(self.at_peak.values())


class Usage(Document):
    ranks: list[RankUsage]
