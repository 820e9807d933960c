"""A rollout: the responses to a batch of prompts, with their scores."""

import copy
import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean, pstdev

import torch
from pydantic import BaseModel

from core.recipe.rl_sections import ROLES, Role
from core.recipe.schema import ComputeSection, Recipe
from core.rows.balancing import fill_in_order, split_responses
from core.stored.evidence import stand_in
from trainer.batching.batches import Prompt
from trainer.batching.packing import Pack, idle_pack, pack_rows, send
from trainer.models.pretrained import Pretrained
from trainer.runtime.ranks import Ranks
from trainer.sampling.generator import Response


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


# Packs a rollout's responses into micro-batches, in which they share their prompt.


@dataclass(frozen=True)
class Pass:
    """A micro-batch of responses. The policy, the reference and the critics all run on this same pack."""

    pack: Pack
    places: tuple[list[int], list[int]]
    """Where its responses are in a rollout's tensors."""
    lengths: list[int]
    by_token: dict[str, torch.Tensor] = field(default_factory=dict)
    """What is known before the updates, such as the old log-probabilities. It is kept on the CPU."""

    def spread(self, table: torch.Tensor) -> torch.Tensor:
        """Gives each token its response's entry in a rollout's tensor."""
        return table[self.places].repeat_interleave(torch.tensor(self.lengths, dtype=torch.long))

    def sums(self, by_token: torch.Tensor) -> torch.Tensor:
        """Sums over each response's tokens. The result of an idle pass is empty, yet stays in the autograd graph."""
        return torch.stack([each.sum() for each in by_token.split(self.lengths)]) if self.lengths else by_token


def like(other: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    return send(tensor.to(other.dtype), other.device)


def idle_pass() -> Pass:
    return Pass(idle_pack(), ([], []), [])


def passes_of(
    groups: Sequence[Group], place_of: Mapping[int, int], pretrained: Pretrained, compute: ComputeSection
) -> list[Pass]:
    max_tokens, across_rows = compute.max_tokens, compute.share_across_rows and pretrained.computation.shares_prefix
    parts = [(group, numbers) for group in groups for numbers in _parts(group, pretrained, max_tokens)]
    sizes = [
        len(group.prompt.tokens) + sum(group.outcome.lengths[each] for each in numbers) for group, numbers in parts
    ]
    passes = []
    for chosen in fill_in_order(sizes, max_tokens):
        rows = [parts[index] for index in chosen]
        sequences = [
            [group.prompt.tokens + group.responses[each].tokens for each in numbers] for group, numbers in rows
        ]
        responses = [(group, number) for group, numbers in rows for number in numbers]
        lengths = [group.outcome.lengths[number] for group, number in responses]
        starts = [len(group.prompt.tokens) for group, _ in responses]
        targets = [[(start, start + length)] for start, length in zip(starts, lengths, strict=True)]
        images = [group.prompt.pixels for group, _ in rows]
        pack = pack_rows(sequences, pretrained.chat.image_token_id, images, targets, across_rows)
        places = [place_of[group.prompt.row] for group, _ in responses], [number for _, number in responses]
        passes.append(Pass(pack, places, lengths))
    return passes


def _parts(group: Group, pretrained: Pretrained, max_tokens: int) -> list[list[int]]:
    if not pretrained.computation.shares_prefix:
        return [[number] for number in range(len(group.responses))]
    return split_responses(len(group.prompt.tokens), group.outcome.lengths, max_tokens)
