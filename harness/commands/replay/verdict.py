"""What a replay found. `replay --json` prints these fields."""

from typing import Literal

from pydantic import BaseModel


class Difference(BaseModel):
    step: int
    part: str
    """What differs: a key of `provenance.diff.PARTS`, or "record", "weights" or "evaluation"."""
    problem: str
    cause: str


class Verdict(BaseModel):
    verdict: Literal["identical", "close", "different"]
    first_step: int | None
    last_step: int | None
    first_difference: Difference | None
    largest_loss_difference: float
    relative_loss_difference: float
    outputs_compared: list[str]
    final_figures: dict[str, tuple[float, float | None]]
    """The recorded and the replayed value of each final metric. Empty if bit-identical results are expected."""
    has_fingerprints: bool
    other_hardware: list[str]
    other_environment: list[str]
    steps_recorded: int
    same_rows: bool
