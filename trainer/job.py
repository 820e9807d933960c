"""The messages between the harness and the trainer: the job, and what the trainer reports back."""

import json
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from trainer.documents import Document
from trainer.recipe.schema import Kind, Recipe

Split = Literal["train", "eval"]
SPLITS: tuple[Split, ...] = ("train", "eval")


class Cluster(BaseModel):
    nodes: int = 1
    node_rank: int = 0
    master_host: str = "127.0.0.1"
    master_port: int | None = None


class Job(Document):
    kind: Kind
    recipe: Recipe
    cluster: Cluster = Cluster()
    gpu_uuids: list[str] = []
    allow_unpinned: bool = False
    invocation: str = ""
    base_model_sha256: str = ""
    builds_model: bool = False
    start_step: int = 0
    """The checkpoint to go on from, which the harness has verified."""


class TokenCounts(BaseModel):
    used: int = 0
    dropped: dict[str, int] = {}
    truncated: int = 0
    tokens_computed: int = 0
    tokens_in_full_sequences: int = 0
    longest_row: int = 0


class Preparation(Document):
    python: str
    packages_sha256: str
    max_length: int
    splits: dict[Split, TokenCounts]


class Failure(Document):
    time: float
    rank: int | None
    exit_code: int
    problem: str
    mend: str = ""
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
