"""What a replay found. `replay --json` prints these fields."""

from typing import Literal

from pydantic import BaseModel

from harness.provenance.artifacts import Form


class Difference(BaseModel):
    step: int
    part: str
    """A key of `provenance.diff.PARTS`, or "metrics", "record", "weights", "evaluation" or "checkpoint"."""
    problem: str
    cause: str


class FileCoverage(BaseModel):
    """The outputs that were compared with the replay's own, by their names in a run folder."""

    on_disk: list[str] = []
    """Compared byte for byte, as they lie on disk."""
    by_meaning: list[str] = []
    """On disk, and the same but for the names under which the replay was given the inputs."""
    by_hash: list[str] = []
    """Not on disk. The hash in the receipt was compared."""
    differing: list[str] = []
    """Not the replay's bytes, which other training code or other names may explain. They rule out `identical`."""
    not_compared: dict[str, str] = {}
    """Each with the reason."""

    @property
    def compared(self) -> list[str]:
        return [*self.on_disk, *self.by_meaning, *self.by_hash]


class Coverage(BaseModel):
    whole: bool
    """Whether the replay trained a finished run from its base model to its end."""
    given: Form
    source: Literal["installed", "recorded"]
    bundled_image: bool
    """Whether it ran in an image that came with a bundle, which could give any result."""
    starts_from: str
    """`base model`, or the name of a checkpoint."""
    updates_compared: int
    updates_planned: int | None
    final_model: bool
    """Whether the final weights were compared, and are the same bit for bit."""
    files: FileCoverage


class Verdict(BaseModel):
    verdict: Literal["identical", "close", "different"]
    coverage: Coverage
    first_step: int | None
    last_step: int | None
    first_difference: Difference | None
    largest_loss_difference: float
    relative_loss_difference: float
    signal_gaps: dict[str, tuple[float, float]]
    """For RL, by reward and cost: the mean gap between the steps' means, and the gap that `close` allows."""
    outputs_compared: list[str]
    """The final model's weight files, if they were compared. `coverage` lists every file."""
    final_figures: dict[str, tuple[float, float | None]]
    """The recorded and the replayed value of each final metric. Empty if bit-identical results are expected."""
    has_fingerprints: bool
    same_updates: bool
    """Whether every update that was compared is the same, bit for bit."""
    other_code: bool
    """Whether other training code made the run than replayed it."""
    other_hardware: list[str]
    other_environment: list[str]
    steps_recorded: int
    same_rows: bool
