"""Combines an ensemble's scores into one (Coste et al., arXiv 2310.02743)."""

import hashlib
from collections.abc import Sequence
from statistics import fmean

from pydantic import BaseModel

from core.recipe.rl_sections import Method


class EnsembleRule(BaseModel, frozen=True):
    method: Method = "mean"
    is_cost: bool = False
    """Whether the scores are costs, for which the conservative choice is the higher one."""
    uncertainty_weight: float = 0.5
    seed: int = 0

    def combine(self, scores: Sequence[float], prompt: str) -> float:
        """Combines the members' scores for one response.

        `random` picks a member by hashing the prompt, so one prompt's responses are comparable, whatever the row order.
        """
        if self.method == "worst":
            return max(scores) if self.is_cost else min(scores)
        if self.method == "random":
            return scores[int.from_bytes(hashlib.sha256(f"{self.seed} {prompt}".encode()).digest()) % len(scores)]
        mean = fmean(scores)
        if self.method == "mean":
            return mean
        penalty = self.uncertainty_weight * fmean((score - mean) ** 2 for score in scores)
        return mean + penalty if self.is_cost else mean - penalty
