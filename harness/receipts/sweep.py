"""A sweep's folder: the runs of `train --vary` and `--seeds`, and sweep.json, the plan that lists them all.

Reference: files > Sweep folder

Each run of a sweep has an ordinary run folder, such as `lr-1e-5/seed-1/`. With no `--seeds` that is `lr-1e-5/`, and
with no `--vary` it is `seed-1/`.
"""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from core.base.documents import Document, read_json_object
from core.base.errors import BadInput
from core.base.file_locks import is_locked
from core.base.upgrade import RECIPE_VERSION
from core.kinds import Kind
from core.recipe.schema import Recipe
from core.stored.run_folder import RunFolder


class PlannedRun(BaseModel):
    name: str = Field(pattern=r"^[\w][\w.+-]*(/[\w][\w.+-]*)?$")
    """Its folder, within the sweep's."""
    recipe: Recipe
    """Resolved, with local paths."""
    command: list[str]
    """The command line for its receipt, without the flags."""
    origin: dict[str, Any] | None = None


class SweepPlan(Document):
    FORMAT = "sweep"
    format_version: int = RECIPE_VERSION
    kind: Kind
    varied: list[str]
    """The keys of --vary."""
    parallel: int | None
    options: dict[str, Any]
    """The launch options that differ from their defaults."""
    runs: list[PlannedRun]


@dataclass(frozen=True)
class SweepFolder:
    """A sweep's paths."""

    root: Path

    @property
    def plan(self) -> Path:
        """The plan: each run's resolved recipe, and the launch options. It has local paths, so do not publish it."""
        return self.root / "sweep.json"

    @property
    def log(self) -> Path:
        """The progress of all the runs, and the closing table.

        The sweep's supervisor holds a lock on it for as long as it lives.
        """
        return self.root / "sweep.log"

    @property
    def work(self) -> Path:
        return self.root / ".work"

    @property
    def queue(self) -> Path:
        return self.work / "queue.json"

    @property
    def events(self) -> Path:
        return self.work / "events.jsonl"

    @property
    def stop_request(self) -> Path:
        return self.work / "stop"

    @property
    def is_live(self) -> bool:
        return is_locked(self.log)

    def runs(self) -> list[RunFolder]:
        """Returns every planned run, whether it has started or not."""
        return [RunFolder(self.root / each.name) for each in SweepPlan.read(self.plan).runs]


def sweep_at(folder: Path) -> SweepFolder | None:
    """Other tools write files named sweep.json too, so ours is known by its keys."""
    sweep = SweepFolder(folder.resolve())
    with suppress(BadInput):
        if {"format_version", "varied", "runs"} <= read_json_object(sweep.plan).keys():
            return sweep
    return None


def find_sweep(folder: Path) -> SweepFolder | None:
    """Returns the sweep that has a run at or under this folder: a run's, one setting's or the sweep's own."""
    real = folder.resolve()
    for sweep in filter(None, map(sweep_at, (real, *real.parents[:2]))):
        if any(run.root.is_relative_to(real) for run in sweep.runs()):
            return sweep
    return None


def planned_under(folder: Path) -> list[Path]:
    """Returns the runs that a sweep plans at or under this folder, by paths that start with it."""
    sweep, real = find_sweep(folder), folder.resolve()
    return [
        folder / run.root.relative_to(real) for run in (sweep.runs() if sweep else ()) if run.root.is_relative_to(real)
    ]
