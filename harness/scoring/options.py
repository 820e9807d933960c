"""The options of the commands that score or generate. cli/flags.py gives each its flag."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class ModelOptions:
    precision: Literal["bf16", "fp32"] | None = None
    bits: Literal["8", "4"] | None = None


@dataclass(frozen=True)
class ScoringOptions(ModelOptions):
    ensemble: Literal["mean", "worst", "uncertainty", "random"] | None = None
    uncertainty_weight: float = 0.5
    seed: int = 0
    normalize: bool = False
    kind: Literal["rm", "cm"] | None = None
    skip_probes: bool = False
