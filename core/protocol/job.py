"""job.json: what the harness asks the trainer to do."""

from pydantic import BaseModel

from core.base.documents import Document
from core.protocol.ensembles import EnsembleRule
from core.protocol.rehearsal import Rehearsal
from core.recipe.schema import Kind, Recipe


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

    @property
    def is_replay(self) -> bool:
        return self.last_step is not None
