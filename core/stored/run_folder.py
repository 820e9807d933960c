"""The paths in a run folder. The harness and the trainer communicate only through these files."""

from dataclasses import dataclass, replace
from pathlib import Path

PREPARATION, BUILT_MODEL = "preparation.json", "tiny-llava"
"""Names inside `RunFolder.prepared`."""
MODEL_FACTS = "facts.json"
REFERENCE_NAME = "reference.json"
"""The file inside `RunFolder.reference`."""
TRAINED_ROWS, PARENT_ROWS = "trained_rows.json", "parent_rows.json"
"""In a run folder, and in each model that it exports."""


@dataclass(frozen=True)
class RunFolder:
    root: Path
    node: int = 0
    attempt: int = 1
    """Counts the run's launches. Each has its own work folder, so a process left from another cannot interfere."""

    def on_node(self, node: int) -> "RunFolder":
        return replace(self, node=node)

    @property
    def recipe(self) -> Path:
        return self.root / "recipe.yaml"

    @property
    def local(self) -> Path:
        return self.root / "local.json"

    @property
    def receipt(self) -> Path:
        return self.root / "receipt.json"

    @property
    def envelope(self) -> Path:
        return self.root / "receipt.dsse.json"

    @property
    def trained_rows(self) -> Path:
        return self.root / TRAINED_ROWS

    @property
    def parent_rows(self) -> Path:
        return self.root / PARENT_ROWS

    @property
    def report(self) -> Path:
        return self.root / "report.html"

    @property
    def tensorboard(self) -> Path:
        return self.root / "tensorboard"

    @property
    def adapter(self) -> Path:
        return self.root / "adapter"

    @property
    def metrics(self) -> Path:
        return self.root / "metrics.jsonl"

    @property
    def evaluation(self) -> Path:
        return self.root / "eval.json"

    @property
    def evaluation_scores(self) -> Path:
        return self.root / "eval_scores.jsonl"

    @property
    def evaluation_labels(self) -> Path:
        return self.root / "eval_labels.jsonl"

    @property
    def model(self) -> Path:
        return self.root / "model"

    @property
    def best_model(self) -> Path:
        return self.root / "best-model"

    @property
    def unproved_model(self) -> Path:
        """The files of an export that failed its proof. The next export deletes them."""
        return self.root / "unproved-model"

    @property
    def checkpoints(self) -> Path:
        return self.root / "checkpoints"

    @property
    def checkpoint_models(self) -> Path:
        return self.root / "checkpoint-models"

    def checkpoint_model(self, step: int) -> Path:
        """The model that was made from this step's checkpoint, once a command has been given that as its MODEL."""
        return self.checkpoint_models / f"step-{step}"

    @property
    def sources(self) -> Path:
        return self.root / "source"

    def source_archive(self, sha256: str) -> Path:
        """Scorewright's source as an attempt ran it, named by its digest."""
        return self.sources / f"{sha256}.zip"

    @property
    def log(self) -> Path:
        return self.root / ("train.log" if self.node == 0 else f"train-node-{self.node}.log")

    @property
    def supervisor_lock(self) -> Path:
        """The supervisor holds a lock on its log for as long as it lives."""
        return self.log

    # Every path below is private to one node's processes, and is deleted when they end.

    @property
    def work(self) -> Path:
        return self.root / ".work" / f"leg-{self.attempt}-node-{self.node}"

    @property
    def request(self) -> Path:
        return self.work / "request.json"

    @property
    def job(self) -> Path:
        return self.work / "job.json"

    @property
    def events(self) -> Path:
        return self.work / "events.jsonl"

    @property
    def trainer_lock(self) -> Path:
        return self.work / "trainer.lock"

    @property
    def stop_request(self) -> Path:
        return self.work / "stop"

    @property
    def stop_confirmation(self) -> Path:
        return self.work / "stopped"

    def beat_of(self, rank: int) -> Path:
        return self.work / f"rank-{rank}.beat"

    @property
    def environment(self) -> Path:
        return self.work / "environment.json"

    @property
    def prepared(self) -> Path:
        """The output of the prepare stage, which the harness then keeps in its cache."""
        return self.work / "prepared"

    @property
    def reference(self) -> Path:
        return self.work / "reference"

    @property
    def usage(self) -> Path:
        """The result of a rehearsal."""
        return self.work / "usage.json"

    @property
    def model_facts(self) -> Path:
        """The result of the inspect stage."""
        return self.work / "inspected" / MODEL_FACTS

    def responses_of(self, policy: int, rank: int) -> Path:
        return self.work / f"responses-{policy}-{rank}.jsonl"

    def scores_of(self, member: int, rank: int) -> Path:
        return self.work / f"scores-{member}-{rank}.jsonl"

    @property
    def failures(self) -> Path:
        return self.work / "failures"

    @property
    def observations(self) -> Path:
        return self.work / "observations"
