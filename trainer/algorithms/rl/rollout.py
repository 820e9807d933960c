"""A rollout: the responses to a batch of prompts, with their scores."""

import copy
import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, pstdev

import torch
from pydantic import BaseModel

from core.protocol.evidence import stand_in
from core.recipe.rl_sections import ROLES, Role
from core.recipe.schema import Recipe
from trainer.batching.batches import Prompt
from trainer.models.generation.generator import Response
from trainer.runtime.ranks import Ranks


class Outcome(BaseModel):
    """What every rank learns of one prompt's responses. Each list has an entry for each response."""

    row: int
    lengths: list[int]
    cut_off: list[bool]
    scores: dict[Role, list[float | None]]
    digest: str
    """Of the responses' tokens."""
    why_unscored: str | None = None
    texts: list[str] = []
    kl: list[float] = []
    """The last two are filled in only by an evaluation."""


@dataclass(frozen=True)
class Group:
    """A prompt's responses, on the rank that generated them."""

    prompt: Prompt
    responses: Sequence[Response]
    texts: list[str]
    outcome: Outcome


def digest_of(content: object) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]


class Rollout:
    """The outcomes of the global batch, in its order. Its tensors are (prompts, responses), in float64 on the CPU."""

    def __init__(self, own: Sequence[Outcome], rows: Sequence[int], ranks: Ranks, recipe: Recipe) -> None:
        """Gathers the outcomes, so every rank must call it."""
        gathered = ranks.gather([each.model_dump() for each in own])
        self._recipe = recipe
        self._arrange([Outcome.model_validate(each) for of_rank in gathered for each in of_rank], rows)

    def of(self, rows: Sequence[int]) -> "Rollout":
        """Returns the outcomes of only these rows."""
        part = copy.copy(self)
        part._arrange(self.outcomes, rows)
        return part

    def _arrange(self, outcomes: Sequence[Outcome], rows: Sequence[int]) -> None:
        by_row = {each.row: each for each in outcomes}
        self.outcomes = [by_row[row] for row in rows]
        self.place_of = {row: index for index, row in enumerate(rows)}
        self.lengths = torch.tensor([each.lengths for each in self.outcomes], dtype=torch.float64)
        self._cut_off = torch.tensor([each.cut_off for each in self.outcomes])

    @property
    def digest(self) -> str:
        return digest_of([each.digest for each in self.outcomes])

    @property
    def why_unscored(self) -> str | None:
        return next(filter(None, (each.why_unscored for each in self.outcomes)), None)

    def scored(self, role: Role) -> list[float]:
        return [score for each in self.outcomes for score in each.scores.get(role, ()) if score is not None]

    def counted(self, role: Role) -> list[float]:
        """Returns every response's score, with a bad one in place of any that is missing."""
        missing = stand_in(role, self.scored(role), self._recipe.cost.limit)
        return [missing if score is None else score for each in self.outcomes for score in each.scores.get(role, ())]

    def signal(self, role: Role) -> torch.Tensor:
        """Returns the rewards or costs to train on."""
        signal, rl = torch.tensor(self.counted(role), dtype=torch.float64).view_as(self.lengths), self._recipe.rl
        if role == "reward":
            signal -= rl.cut_off_penalty * self._cut_off.double()
            if rl.length_buffer:
                spare = self._recipe.generation.max_new_tokens - self.lengths
                signal -= (1 - spare / rl.length_buffer).clamp(min=0)
        return signal

    @property
    def is_trained(self) -> torch.Tensor:
        """Which responses count in the losses. None does if the batch has no reward at all."""
        return (~(self._cut_off & self._recipe.rl.mask_cut_off) & bool(self.scored("reward"))).double()

    def metrics(self) -> dict[str, float]:
        """The means come before any penalty."""
        metrics: dict[str, float] = {}
        for role in ROLES:
            if (scores := self.counted(role)) and (role == "cost" or self.scored(role)):
                metrics |= {role: fmean(scores), f"{role}_std": pstdev(scores)}
        if costs := self.counted("cost"):
            metrics["unsafe_share"] = fmean(each > 0 for each in costs)
            metrics["uncosted"] = len(costs) - len(self.scored("cost"))
        unscored = sum(None in scores for each in self.outcomes for scores in zip(*each.scores.values(), strict=True))
        counts = {"cut_off": int(self._cut_off.sum()), "unscored": unscored}
        return metrics | {"response_tokens": self.lengths.mean().item(), **counts}
