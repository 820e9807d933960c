"""What the user asked for. The command writes it, and the supervisor carries it out."""

from pathlib import Path

from pydantic import BaseModel

from core.base.documents import Document
from core.protocol.job import Cluster
from core.recipe.schema import Kind, Recipe
from harness.gpus.selection import GpuRequirements
from harness.launch.placement import Placement


class Replay(BaseModel):
    """A range of another run's steps, to be trained again."""

    receipt: Path
    start_step: int
    last_step: int
    checkpoint: Path | None


class Request(Document):
    kind: Kind
    recipe: Recipe
    """The recipe, with local paths."""
    command: list[str]
    """The command line for the receipt, with local paths removed."""
    placement: Placement = Placement()
    restarts: int = 0
    resumes: bool = False
    allow_changed_environment: bool = False
    ignore_estimates: bool = False
    cluster: Cluster = Cluster()
    run_id: str | None = None
    sign_key: Path | None = None
    wandb: str | None = None
    replay: Replay | None = None

    @property
    def gpu_requirements(self) -> GpuRequirements:
        return self.placement.gpu_requirements(self.recipe)
