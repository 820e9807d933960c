"""Scorewright's own part of a receipt: what happened, where, and with what result."""

from datetime import UTC, datetime
from typing import Any, Literal

from pydantic import BaseModel

from trainer.documents import FORMAT_VERSION

Status = Literal["running", "finished", "failed", "refused", "interrupted"]


class NodeRecord(BaseModel):
    node: int
    runtime: dict[str, Any] | None = None
    host: dict[str, Any]
    declared: dict[str, Any] | None = None
    """The devices that the harness reserved and asked for."""
    observed: list[dict[str, Any]] = []
    """What each rank found."""


class Leg(BaseModel):
    """One launch of the run, from start to end."""

    command: list[str]
    started: str
    finished: str | None = None
    status: Status = "running"
    exit_code: int | None = None
    source: dict[str, Any]
    nodes: list[NodeRecord]


class RunRecord(BaseModel):
    format_version: int = FORMAT_VERSION
    status: Status = "running"
    steps_planned: int | None = None
    steps_done: int = 0
    data: dict[str, Any] | None = None
    metrics: dict[str, Any] | None = None
    legs: list[Leg]


def now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
