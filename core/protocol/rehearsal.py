"""The request and the result of a rehearsal, which simulates one update to measure memory and communication."""

from typing import Any, Literal

from pydantic import BaseModel

from core.base.documents import Document
from core.protocol.findings import Computation

Use = Literal[
    "weights", "gathered", "optimizer", "gradients", "activations", "temporary", "images", "frozen", "kv_cache"
]


class RowSize(BaseModel, frozen=True):
    """The token counts of a row, which are all that its memory use depends on."""

    prefix: int
    suffixes: tuple[int, ...]
    predicted: tuple[int, ...] = ()
    """For a policy: how many tokens of each sequence are predicted."""
    image_tokens: int = 0

    @property
    def tokens(self) -> int:
        return self.prefix + sum(self.suffixes)

    def unshared(self) -> "RowSize":
        """Returns the row as a model that cannot share its prefix computes it."""
        suffixes, images = tuple(self.prefix + each for each in self.suffixes), self.image_tokens * len(self.suffixes)
        return RowSize(prefix=0, suffixes=suffixes, predicted=self.predicted, image_tokens=images)

    def scaled_to(self, tokens: int) -> "RowSize":
        """Returns a row of about `tokens` tokens, with the same images and the same proportions of text."""
        text = max(tokens - self.image_tokens, len(self.suffixes) + 1)
        suffixes = tuple(max(1, suffix * text // (self.tokens - self.image_tokens)) for suffix in self.suffixes)
        prefix = self.image_tokens + max(1, text - sum(suffixes))
        return RowSize(prefix=prefix, suffixes=suffixes, predicted=suffixes, image_tokens=self.image_tokens)


Passes = list[list[RowSize]]


class Companion(BaseModel):
    config: dict[str, Any]
    computation: Computation


class RlRehearsal(BaseModel):
    prompts: list[RowSize]
    """Those that a rank generates for in a step."""
    scorers: list[Companion]
    critics: list[Companion]


class Rehearsal(BaseModel):
    config: dict[str, Any]
    ranks: int
    rows_in_memory: int
    """How many rows a rank holds decoded images for: those of this update and the next."""
    passes: dict[int, Passes]
    """For each rank to rehearse, the micro-batches of one update."""
    rl: RlRehearsal | None = None


class Launches(BaseModel):
    """What the host asks of the device in the rehearsed passes and the optimizer's step."""

    operations: int = 0
    """Each launches a kernel or a few. Views and allocations are not counted."""
    attention: int = 0
    syncs: int = 0
    """How often the host waits for the device."""


class RankUsage(BaseModel):
    rank: int
    at_peak: dict[Use, int]
    """By use, the bytes of the live tensors on the device at the moment of peak memory."""
    host_bytes: int
    """The peak host memory that a GPU rank's tensors use during training."""
    sent_in_pass: int
    """The bytes that the rank sends for one micro-batch."""
    sent_in_step: int
    """The bytes that it sends in the optimizer step."""
    elementwise_bytes_per_token: int
    """What a training pass's operations read and write, but for products and attention."""
    launches: Launches | None = None
    by_phase: dict[str, int] = {}
    """For RL: the peak in each part of a step."""
    launches_per_token: int | None = None
    """For RL: the operations of one sampled token, with no graph."""

    @property
    def peak_bytes(self) -> int:
        return sum(self.at_peak.values())


class Usage(Document):
    ranks: list[RankUsage]
