"""The messages between the harness and the trainer: the job, and what the trainer reports back."""

import json
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from core.base.documents import Document
from core.data.problems import Problem
from core.protocol.ensembles import EnsembleRule
from core.protocol.rehearsal import Rehearsal
from core.recipe.schema import Kind, Recipe

Split = Literal["train", "eval"]
SPLITS: tuple[Split, ...] = ("train", "eval")
FULL_DISK_EXIT_CODE = 28
"""How the trainer ends when the disk has no room even for its `Failure`."""


class Cluster(BaseModel):
    nodes: int = 1
    node_rank: int = 0
    master_host: str = "127.0.0.1"
    master_port: int | None = None


class Member(BaseModel):
    """One model of those that score."""

    name: str
    files: dict[str, str]
    """The SHA256 of each."""
    shift: float = 0.0
    scale: float = 1.0


class Serving(BaseModel):
    host: str
    port: int
    token_sha256: str | None
    max_waiting: int
    replicas: int


class Scoring(BaseModel):
    members: list[Member]
    ensemble: EnsembleRule
    bits: int | None = None
    max_length: int | None = None
    checks_probes: bool = True
    rows: int = 0
    serving: Serving | None = None


class Job(Document):
    kind: Kind
    recipe: Recipe
    cluster: Cluster = Cluster()
    gpu_uuids: list[str] = []
    allow_unpinned: bool = False
    invocation: str = ""
    base_model: dict[str, str] = {}
    """The SHA256 of each of its files."""
    builds_model: bool = False
    start_step: int = 0
    """The checkpoint to go on from, which the harness has verified."""
    last_step: int | None = None
    """Set in a replay, which stops there, and evaluates only after the run's very last update."""
    scoring: Scoring | None = None
    """Set where the job is to score, and not to train."""
    rehearsal: Rehearsal | None = None


class TokenCounts(BaseModel):
    used: int = 0
    truncated: int = 0
    tokens_computed: int = 0
    tokens_in_full_sequences: int = 0
    longest_row: int = 0


class TokenisedSplit(BaseModel):
    counts: TokenCounts = TokenCounts()
    problems: list[Problem] = []
    """Those that only the tokens show."""
    length_percentiles: dict[int, int] = {}
    """Of each row's longest sequence, before any is dropped or cut."""
    first_row: list[str] = []
    """Its sequences, decoded."""
    longest_place: str = ""


class Preparation(Document):
    max_length: int
    splits: dict[Split, TokenisedSplit]
    image_token_id: int | None = None


class Environment(Document):
    python: str
    packages_sha256: str


class Failure(Document):
    time: float
    rank: int | None
    exit_code: int
    problem: str
    hint: str = ""
    signal: int | None = None
    is_crash: bool = True
    """False where the trainer knew the cause, so that starting again would meet it again."""


class Observation(Document):
    """What one rank found around it, as opposed to what the harness asked for."""

    rank: int
    python: str
    packages: dict[str, str]
    backend: str
    device: str
    gpu_uuid: str | None
    threads: int
    deterministic_algorithms: bool
    settings: dict[str, str]
    trainable_parameters: int
    peak_gpu_bytes: int | None = None
    peak_host_bytes: int | None = None


def append_line(path: Path, content: dict[str, Any]) -> None:
    """Appends JSON in one write, so that lines from several processes never mix."""
    with path.open("ab") as file:
        file.write(json.dumps(content, allow_nan=False).encode() + b"\n")
