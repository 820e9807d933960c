"""What the trainer finds and reports: of a model's config, of the tokenized rows, and of its own software."""

import platform
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel

from core.architectures.shape import Shape
from core.base.documents import Document
from core.base.hashing import sha256_of_listing
from core.base.package_versions import installed_versions
from core.recipe.schema import AttentionKernel, ElementwiseKernel
from core.rows.problems import Problem
from core.rows.sample import Split


class Computation(BaseModel, frozen=True):
    """The savings that were proved to leave this architecture's results unchanged."""

    shares_prefix: bool = True
    memory_efficient: bool = False
    """Whether our norm, gated activation and rotation may replace the model's own."""
    short_last_layer: bool = False
    """Whether the last layer may return only the tokens that the head reads, and in a scorer compute little else."""
    runs_layers_once: bool = True
    """False if a pass loops over layers or leaves some out, so that ZeRO-3 must gather the whole model."""
    why_unshared: str = ""
    is_causal: bool = True
    """False if a token's output depends on later tokens, so that the model cannot be a policy."""


class ModelFacts(Document):
    """What the inspect stage finds out from a model's config alone, before a GPU is taken."""

    shape: Shape
    computation: Computation = Computation()


class TokenCounts(BaseModel):
    used: int = 0
    truncated: int = 0
    tokens_computed: int = 0
    tokens_in_full_sequences: int = 0
    longest_row: int = 0


class Overflow(BaseModel):
    """A prompt that a scorer could read, but not with the longest response that the policy may give."""

    problem: str
    room: int
    """The most new tokens that fit."""


class TokenizedSplit(BaseModel):
    counts: TokenCounts = TokenCounts()
    problems: list[Problem] = []
    """Only the problems that tokenizing reveals. The harness has already reported the others."""
    used_by_set: dict[str, int] = {}
    """In a mix. Like `counts.used`, it counts each copy of a row."""
    length_percentiles: dict[int, int] = {}
    """Percentiles of each row's longest sequence, in tokens, before any row is dropped or truncated."""
    first_row: list[str] = []
    """The sequences of the first usable row, decoded to text."""
    first_learned: list[str] = []
    """For a policy: each span of its first sequence that is in the loss."""
    longest_place: str = ""
    """The file and row number of the longest row that is used."""
    unread_arguments: dict[str, str] = {}
    """The rows' arguments that the chat template never reads, each with the first row that has it."""
    divided: int = 0
    """The conversations that SFT learns as several rows."""
    overflows: int = 0
    tightest: Overflow | None = None
    """The overflow with the least room."""

    def extend(self, later: Self) -> None:
        """Adds what was found in the rows that follow, except the percentiles. A tie goes to the earlier row."""
        counts = self.counts
        counts.used += later.counts.used
        counts.truncated += later.counts.truncated
        counts.tokens_computed += later.counts.tokens_computed
        counts.tokens_in_full_sequences += later.counts.tokens_in_full_sequences
        if later.counts.longest_row > counts.longest_row:
            counts.longest_row, self.longest_place = later.counts.longest_row, later.longest_place
        self.problems += later.problems
        for name, used in later.used_by_set.items():
            self.used_by_set[name] = self.used_by_set.get(name, 0) + used
        if not self.first_row:
            self.first_row, self.first_learned = later.first_row, later.first_learned
        for name, place in later.unread_arguments.items():
            self.unread_arguments.setdefault(name, place)
        self.divided += later.divided
        self.overflows += later.overflows
        self.tightest = min(filter(None, (self.tightest, later.tightest)), key=lambda each: each.room, default=None)


class Preparation(Document):
    """preparation.json: what the prepare stage found when it tokenized the rows."""

    max_length: int
    splits: dict[Split, TokenizedSplit]
    image_token_id: int | None = None
    template_date: str | None = None
    """What the chat template writes as today's date, if it writes one."""
    why_new_critic: dict[str, str] = {}
    """For each signal whose first scorer does not read the policy's tokens: how it differs."""


class InstalledSoftware(Document):
    python: str
    packages_sha256: str

    @classmethod
    def of_this_python(cls, lock: Path) -> Self:
        return cls(python=platform.python_version(), packages_sha256=sha256_of_listing(installed_versions(lock)))


DecodingKernel = Literal["graph", "flash", "dense", "own"]


class Observation(Document):
    """One rank's actual software, device and settings, which may differ from what the harness asked for."""

    rank: int
    python: str
    packages: dict[str, str]
    backend: str
    device: str
    gpu_uuid: str | None
    threads: int
    deterministic_algorithms: bool
    attention: AttentionKernel = "plain"
    elementwise: ElementwiseKernel = "plain"
    decoding: DecodingKernel | None = None
    settings: dict[str, str]
    trainable_parameters: int
    peak_gpu_bytes: int | None = None
    peak_host_bytes: int | None = None
    pinned_bytes: int | None = None
