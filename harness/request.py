"""What the user asked for. The command writes it, and the supervisor carries it out."""

from harness.gpus.choosing import Wanted
from harness.launch_options import RuntimeChoice
from trainer.documents import Document
from trainer.job import Cluster
from trainer.recipe.schema import Kind, Recipe


class Request(Document):
    kind: Kind
    recipe: Recipe
    """With this machine's paths."""
    command: list[str]
    """For the receipt, so without this machine's paths."""
    runtime: RuntimeChoice = "auto"
    named_gpus: tuple[str, ...] = ()
    preferred_gpus: tuple[str, ...] = ()
    wait: bool = False
    restarts: int = 0
    resumes: bool = False
    allow_changed_environment: bool = False
    allow_unpinned: bool = False
    ignore_estimates: bool = False
    cluster: Cluster = Cluster()
    run_id: str | None = None

    @property
    def wanted_gpus(self) -> Wanted:
        count = self.recipe.compute.gpus
        assert count != "auto"
        return Wanted(count, self.named_gpus, self.preferred_gpus, needs_bf16=self.recipe.train.precision == "bf16")
