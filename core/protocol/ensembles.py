"""Combines several models' scores into one (Coste et al., arXiv 2310.02743). Free of torch."""

import hashlib
from collections.abc import Sequence
from statistics import fmean
from typing import Literal

from pydantic import BaseModel

Method = Literal["mean", "worst", "uncertainty", "random"]


class EnsembleRule(BaseModel, frozen=True):
    method: Method = "mean"
    is_cost: bool = False
    """For costs, caution means higher and not lower."""
    uncertainty_weight: float = 0.5
    seed: int = 0

    def combine(self, scores: Sequence[float], prompt: str) -> float:
        """The random member goes by the prompt, so that its responses can be compared, in any order of rows."""
        if self.method == "worst":
            return max(scores) if self.is_cost else min(scores)
        if self.method == "random":
            return scores[int.from_bytes(hashlib.sha256(f"{self.seed} {prompt}".encode()).digest()) % len(scores)]
        mean = fmean(scores)
        if self.method == "mean":
            return mean
        penalty = self.uncertainty_weight * fmean((score - mean) ** 2 for score in scores)
        return mean + penalty if self.is_cost else mean - penalty
