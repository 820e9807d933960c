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
    """One scorer in an ensemble, or the only scorer."""

    name: str
    files: dict[str, str]
    """The SHA256 of each of the model's files."""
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
    """The SHA256 of each of the base model's files."""
    builds_model: bool = False
    start_step: int = 0
    """The step of the checkpoint to resume from, which the harness has verified. 0 starts from the base model."""
    last_step: int | None = None
    """Set only in a replay: the step to stop at. A replay evaluates only after the original run's final step."""
    scoring: Scoring | None = None
    """Set if the job scores rows instead of training."""
    rehearsal: Rehearsal | None = None

    @property
    def is_replay(self) -> bool:
        return self.last_step is not None
