"""Scorewright's own part of a receipt: what happened, where, and with what result."""

from datetime import UTC, datetime
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, Field

from core.base.documents import FORMAT_VERSION
from core.recipe.schema import UNRECORDED_COMPUTE

Status = Literal["running", "finished", "failed", "refused", "stopped", "interrupted", "died"]
SAME_BITS_EITHER_WAY = ("hang_minutes", "gpus", "cpu_ranks")


class NodeRecord(BaseModel):
    node: int
    runtime: dict[str, Any] | None = None
    host: dict[str, Any]
    declared: dict[str, Any] | None = None
    """The devices that the harness reserved and asked for."""
    observed: list[dict[str, Any]] = []
    """What each rank found."""


class Attempt(BaseModel):
    """One launch of the run, from start to end."""

    command: list[str]
    started: str
    finished: str | None = None
    status: Status = "running"
    exit_code: int | None = None
    start_step: int = 0
    """The step of the checkpoint that it went on from."""
    last_step: int | None = None
    source: dict[str, Any]
    compute: Annotated[dict[str, Any], AfterValidator(lambda recorded: UNRECORDED_COMPUTE | recorded)]
    node_count: int = 1
    nodes: list[NodeRecord] = Field(min_length=1)
    changes: list[str] = []
    """How its environment and devices differ from the attempt before."""

    def environment(self) -> dict[str, Any]:
        runtime = self.nodes[0].runtime or {}
        return {
            "Scorewright's version": self.source["version"],
            "the digest of Scorewright's source": self.source["sha256"],
            "the digest of the installed packages": runtime.get("packages_sha256"),
            "Python": runtime.get("python"),
            "the runtime": runtime.get("name"),
            "the base image": runtime.get("base_image"),
        }

    def execution(self) -> dict[str, Any]:
        """The hardware, and the settings that may change the rounding."""
        node = self.nodes[0]
        declared = node.declared or {"ranks": 0, "gpus": [], "driver": None}
        return {
            "the number of nodes": self.node_count,
            "the number of ranks": self.node_count * declared["ranks"],
            "the kind of GPU": ", ".join(sorted({str(gpu["name"]) for gpu in declared["gpus"]})) or None,
            "the driver": declared["driver"],
            "the processor": node.host["cpu"],
            "the processor's instructions": node.host.get("instructions"),
            **{f"compute.{key}": value for key, value in self.compute.items() if key not in SAME_BITS_EITHER_WAY},
        }


class RunRecord(BaseModel, serialize_by_alias=True):
    format_version: int = FORMAT_VERSION
    status: Status = "running"
    steps_planned: int | None = None
    steps_done: int = 0
    bits_may_differ: bool = False
    """From those of an unbroken run, because an attempt had `changes`."""
    parent: dict[str, str] | None = None
    """The run whose model this one started from."""
    data: dict[str, Any] | None = None
    metrics: dict[str, Any] | None = None
    attempts: list[Attempt] = Field(alias="legs")


def now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
