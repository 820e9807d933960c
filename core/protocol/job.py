"""job.json: what the harness asks the trainer to do."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Literal

from pydantic import BaseModel

from core.base.documents import Document
from core.base.hashing import FileGuard
from core.protocol.findings import Computation, Inspection
from core.protocol.rehearsal import Rehearsal
from core.recipe.rl_sections import Method, Role
from core.recipe.schema import ComputeSection, Kind, ModelSection, Recipe
from core.stored.evaluation import Evaluation
from core.stored.evidence import ErrorRates

# Combines an ensemble's scores into one (Coste et al., arXiv 2310.02743).


class EnsembleRule(BaseModel, frozen=True):
    method: Method = "mean"
    is_cost: bool = False
    """Whether the scores are costs, for which the conservative choice is the higher one."""
    uncertainty_weight: float = 0.5
    seed: int = 0

    def combine(self, scores: Sequence[float], prompt: str) -> float:
        """Combines the members' scores for one response.

        `random` picks a member by hashing the prompt, so one prompt's responses are comparable, whatever the row order.
        """
        if self.method == "worst":
            return max(scores) if self.is_cost else min(scores)
        if self.method == "random":
            return scores[int.from_bytes(hashlib.sha256(f"{self.seed} {prompt}".encode()).digest()) % len(scores)]
        mean = fmean(scores)
        if self.method == "mean":
            return mean
        penalty = self.uncertainty_weight * fmean((score - mean) ** 2 for score in scores)
        return mean + penalty if self.is_cost else mean - penalty


class Cluster(BaseModel):
    nodes: int = 1
    node_rank: int = 0
    master_host: str = "127.0.0.1"
    master_port: int | None = None


class Member(BaseModel):
    """One of the models that a job scores or generates with."""

    name: str
    files: dict[str, str]
    """The SHA256 of each of the model's files."""
    shift: float = 0.0
    scale: float = 1.0
    computation: Computation | None = None
    error_rates: ErrorRates = ErrorRates()
    """As its export records them, if it is a cost model."""


class ServedCost(BaseModel):
    """The cost that a server takes from its reward."""

    members: int
    """How many of the job's members give it. They come last."""
    ensemble: EnsembleRule
    weight: float


class Serving(BaseModel):
    host: str
    port: int
    token_sha256: str | None
    max_waiting: int
    """How many requests may be in progress at once: for each replica, or in all if there is no queue."""
    queue_bytes: int
    """The size of the queue in which the other requests wait. With 0 they are refused."""
    too_long: Literal["error", "truncate"]
    cost: ServedCost | None
    assumed_kinds: dict[str, Kind] = {}
    """By name, the kind of each member that records none and was given none."""
    replicas: int


class Scoring(BaseModel):
    members: list[Member]
    ensemble: EnsembleRule
    bits: int | None = None
    max_length: int | None = None
    checks_probes: bool = True
    rows: int = 0
    serving: Serving | None = None


class Signal(Scoring):
    """The scorers that give an RL run its reward, its cost or its gold score."""

    starts_critic: bool = False
    """Whether the first member reads the policy's tokens, so that PPO's critic can start from it."""


def scorer_folder(role: Role, index: int) -> str:
    """Names a signal's member, among a stage's inputs and in the receipt."""
    return f"{role}-{index}"


class Generating(BaseModel):
    policies: list[Member]
    seed: int
    rows: int
    bits: int | None = None


class ReplayPlan(BaseModel):
    """What a replay does differently from the run that it repeats."""

    last_step: int
    last_evaluation: int | None = None
    """It evaluates wherever the run did, up to this step. With None it never evaluates."""
    hashed_checkpoints: dict[int, int] = {}
    """The steps at which to hash a checkpoint without storing its shards, each with its `checkpoint.shard_bytes`."""
    saves_last: bool = False
    """Whether to store a checkpoint of `last_step`, for the next segment to start from."""


class Job(Document):
    kind: Kind
    recipe: Recipe
    cluster: Cluster = Cluster()
    gpu_uuids: list[str] = []
    allow_unpinned: bool = False
    invocation: str = ""
    base_model: dict[str, str] = {}
    """The SHA256 of each of the base model's files."""
    hub_model: str | None = None
    """The hub id of those files, or of an adapter's base, if they came from there or match a built-in pin."""
    builds_model: bool = False
    start_step: int = 0
    """The step of the checkpoint to resume from, which the harness has verified. 0 starts from the base model."""
    checkpoint_hashes: dict[str, str] = {}
    """The SHA256 of each of that checkpoint's files."""
    input_hashes: dict[str, str] = {}
    """The SHA256 that the harness found for each input, by its name in the inputs folder."""
    evaluation: Evaluation | None = None
    """For the convert stage: the run's evaluation at the checkpoint's step, if it has one."""
    replay: ReplayPlan | None = None
    scoring: Scoring | None = None
    """Set if the job scores rows instead of training."""
    generating: Generating | None = None
    """Set if the job generates responses instead of training."""
    signals: dict[Role, Signal] = {}
    rehearsal: Rehearsal | None = None
    inspection: Inspection | None = None
    computation: Computation | None = None
    """What the inspect stage proved for the base model."""

    @property
    def scorer_folders(self) -> list[str]:
        signals = self.signals.items()
        return [scorer_folder(role, index) for role, signal in signals for index in range(len(signal.members))]

    def settings_of(self, member: Member) -> ModelSection:
        """Returns the settings that a member is opened with. In RL the recipe's are the policy's alone."""
        return (ModelSection() if self.signals else self.recipe.model).model_copy(update={"source": member.name})

    def guard(self, inputs: Path, *folders: str) -> FileGuard:
        """Returns a guard over the hashed inputs in these subfolders."""
        hashes = self.input_hashes.items()
        return FileGuard({inputs / name: digest for name, digest in hashes if name.partition("/")[0] in folders})


# Builds torchrun's options. This is separate from the launcher so that `plan` can print them without torch.


def torchrun_options(cluster: Cluster, compute: ComputeSection, spare_port: int | str) -> list[str]:
    return [
        f"--nnodes={cluster.nodes}",
        f"--node-rank={cluster.node_rank}",
        f"--nproc-per-node={compute.ranks_per_node}",
        f"--master-addr={cluster.master_host}",
        f"--master-port={cluster.master_port or spare_port}",
        "--module",
    ]
