"""Scorewright's own part of a receipt: what happened, where, and with what result."""

import os
import platform
import re
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, Field, model_validator

from core.base.documents import OmittedIfNone
from core.base.upgrade import RECIPE_VERSION
from core.protocol.events import Status
from core.recipe.schema import KeepBest
from harness.receipts.changes import Change, changes_between

SAME_BITS_EITHER_WAY = ("hang_minutes", "gpus", "cpu_ranks", "frozen_on_host")
TOKENS = "tokens_in_full_sequences"


@dataclass(frozen=True)
class Environment:
    """The software that an attempt ran with. With its `Execution`, the recipe and the inputs, it fixes the result."""

    version: str
    source_sha256: str
    training_sha256: str
    packages_sha256: str | None
    python: str | None
    runtime: str | None
    base_image: str | None

    def values(self) -> dict[str, Any]:
        return asdict(self)

    def result_values(self) -> dict[str, Any]:
        """The values that can change a result."""
        return {key: value for key, value in asdict(self).items() if key not in ("version", "source_sha256")}

    def changes_since(self, before: "Environment") -> list[Change]:
        """Returns the changes that could alter a result."""
        return changes_between(before.result_values(), self.result_values())

    def all_changes_since(self, before: "Environment") -> list[Change]:
        """Returns every change, including a new version or source whose training code is the same."""
        return changes_between(before.values(), self.values())


@dataclass(frozen=True)
class Execution:
    """The hardware, and the `compute.*` settings that may change the rounding."""

    nodes: int
    ranks: int
    gpu: str | None
    driver: str | None
    cpu: str
    instructions: str | None
    compute: dict[str, Any]

    def hardware(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if key != "compute"}

    def settings(self) -> dict[str, Any]:
        return {f"compute.{key}": value for key, value in self.compute.items()}

    def changes_since(self, before: "Execution") -> list[Change]:
        return changes_between(before.hardware() | before.settings(), self.hardware() | self.settings())


class HostRecord(BaseModel, extra="allow"):
    cpu: str
    instructions: OmittedIfNone[str] = None
    """The instruction sets that torch picks its kernels by. VMs give different CPU generations the same name."""
    cores: int
    kernel: str


def describe_host() -> HostRecord:
    described = Path("/proc/cpuinfo").read_text()
    model = re.search(r"^model name\s*: (.*)$", described, re.MULTILINE)
    return HostRecord(
        cpu=model[1] if model else platform.machine(),
        instructions=" ".join(sorted(set(re.findall(r"\b(?:avx2|avx512f|avx512_bf16|amx_bf16)\b", described)))),
        cores=len(os.sched_getaffinity(0)),
        kernel=platform.release(),
    )


class OpenRecord(BaseModel, extra="allow"):
    """A part of the receipt that keeps unknown keys, so that rewriting the receipt does not lose them."""


class SourceRecord(OpenRecord):
    version: str
    sha256: str
    """The digest of all the source."""
    training_sha256: str
    """The digest of only the code that can change a result."""
    git_commit: str | None
    git_dirty: bool | None
    lock_sha256: str


class RuntimeRecord(OpenRecord):
    name: str
    base_image: str | None
    image: OmittedIfNone[dict[str, Any]] = None
    fallback_reason: str | None
    allow_unpinned: bool
    python: OmittedIfNone[str] = None
    packages_sha256: OmittedIfNone[str] = None


class GpuRecord(OpenRecord):
    index: int
    uuid: str | None
    name: str | None
    memory_bytes: int | None
    energy_joules: float | None = None


class DevicesRecord(OpenRecord):
    ranks: int
    driver: str | None
    gpus: list[GpuRecord]


class NodeRecord(BaseModel):
    node: int
    runtime: RuntimeRecord | None = None
    host: HostRecord
    declared: DevicesRecord | None = None
    """The devices that the harness reserved. It is None if the attempt ended before that."""
    observed: list[dict[str, Any]] = []
    """Each rank's `Observation`."""

    @property
    def imported_packages(self) -> dict[str, str]:
        return dict(self.observed[0].get("packages", {})) if self.observed else {}


class Attempt(BaseModel):
    """One launch of the run, from start to end."""

    command: list[str]
    started: str
    finished: str | None = None
    status: Status = "running"
    exit_code: int | None = None
    start_step: int = 0
    """The step of the checkpoint that it resumed from."""
    last_step: int | None = None
    source: SourceRecord
    compute: dict[str, Any]
    keep_best: KeepBest
    """Its `checkpoint.keep_best`, which a resume may change."""
    recipe: OmittedIfNone[dict[str, Any]] = None
    """The recipe as this attempt's source wrote it, for `--source`. None while the receipt's own is that."""
    node_count: int = 1
    nodes: list[NodeRecord] = Field(min_length=1)
    changes: list[str] = []
    """How its environment and devices differ from the previous attempt's, as sentences for a reader."""

    @property
    def has_trained(self) -> bool:
        return self.nodes[0].declared is not None

    @property
    def environment(self) -> Environment:
        runtime = self.nodes[0].runtime
        return Environment(
            version=self.source.version,
            source_sha256=self.source.sha256,
            training_sha256=self.source.training_sha256,
            packages_sha256=runtime.packages_sha256 if runtime else None,
            python=runtime.python if runtime else None,
            runtime=runtime.name if runtime else None,
            base_image=runtime.base_image if runtime else None,
        )

    @property
    def execution(self) -> Execution:
        node = self.nodes[0]
        devices = node.declared or DevicesRecord(ranks=0, driver=None, gpus=[])
        return Execution(
            nodes=self.node_count,
            ranks=self.node_count * devices.ranks,
            gpu=", ".join(sorted({str(gpu.name) for gpu in devices.gpus})) or None,
            driver=devices.driver,
            cpu=node.host.cpu,
            instructions=node.host.instructions,
            compute={key: value for key, value in self.compute.items() if key not in SAME_BITS_EITHER_WAY},
        )


class Updates(BaseModel):
    """What a replay compares of each update, from step 1, so that it needs no metrics.jsonl."""

    loss: list[float]
    lr: list[float]
    batch: list[str]
    gradients: list[str]
    rollout: OmittedIfNone[list[str]] = None
    reward: OmittedIfNone[list[float | None]] = None
    cost: OmittedIfNone[list[float | None]] = None
    """Only RL has these three. A step in which nothing could be scored has no reward or cost."""

    @classmethod
    def of(cls, rows: list[dict[str, Any]]) -> Self:
        flat = [row | row["fingerprint"] for row in rows]
        return cls(
            **{key: [row.get(key) for row in flat] for key in cls.model_fields if any(key in row for row in flat)}
        )

    @model_validator(mode="after")
    def _has_equal_lengths(self) -> Self:
        if len({len(values) for _, values in self if values is not None}) > 1:
            raise ValueError("the lists differ in length")
        return self

    def by_step(self) -> dict[int, dict[str, Any]]:
        """Returns the values in the shape of rows of metrics.jsonl."""
        lists, rows = {key: values for key, values in self if values is not None}, {}
        for step, values in enumerate(zip(*lists.values(), strict=True), start=1):
            row = {key: value for key, value in zip(lists, values, strict=True) if value is not None}
            fingerprint = {key: row.pop(key) for key in ("batch", "rollout", "gradients") if key in row}
            rows[step] = row | {"fingerprint": fingerprint}
        return rows


class ScorerRecord(OpenRecord):
    """A model that an RL run was trained against, or evaluated with."""

    role: str
    name: str
    inputs: str
    """The folder under which the receipt lists its files."""
    parent: dict[str, str] | None
    """The run that trained it, if Scorewright did."""
    revision: OmittedIfNone[str] = None
    """For a model from the hub, the commit that was used."""
    is_at_chance: OmittedIfNone[bool] = None
    """Set for a cost model with no recorded error rates, whose own receipt shows no clear accuracy."""


class RunStep(BaseModel):
    invocation: str
    step: int | None
    """None for a best-model/ whose run has lost its eval.json."""


class RunRecord(BaseModel, serialize_by_alias=True):
    format_version: int = RECIPE_VERSION
    status: Status = "running"
    steps_planned: int | None = None
    steps_done: int = 0
    bits_may_differ: bool = False
    """Whether the result may differ bitwise from an uninterrupted run's, because an attempt had `changes`."""
    parent: dict[str, str] | None = None
    """The run whose model this one started from."""
    started_from: OmittedIfNone[RunStep] = None
    """Set instead of `parent` if the base model is another run's checkpoint or best-model/."""
    scorers: OmittedIfNone[list[ScorerRecord]] = None
    critics: OmittedIfNone[dict[str, str]] = None
    """For PPO, by signal: whether its critic started from its first `scorer` or from the `policy`."""
    recipe_from: OmittedIfNone[dict[str, str]] = None
    """The run whose receipt gave this one its recipe."""
    shares_prefix: OmittedIfNone[bool] = None
    """Whether sharing passed its check for this model."""
    data: dict[str, Any] | None = None
    metrics: dict[str, Any] | None = None
    attempts: list[Attempt] = Field(alias="legs")
    updates: OmittedIfNone[Updates] = None
    """None while the run is live, or if metrics.jsonl does not have them all."""

    @property
    def trained_attempts(self) -> list[Attempt]:
        return [attempt for attempt in self.attempts if attempt.has_trained]

    @property
    def row_facts(self) -> dict[str, Any]:
        """What shows that the same files were read and tokenized in the same way."""
        data, keys = self.data or {}, ("sha256", "used", TOKENS)
        parts = (part for part in ("train", "eval", "sft") if isinstance(data.get(part), dict))
        return {f"{part}_rows.{key}": data[part].get(key) for part in parts for key in keys}

    @property
    def scorer_revisions(self) -> dict[str, str]:
        """By hub id."""
        return {each.name: each.revision for each in self.scorers or () if each.revision}


def now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
