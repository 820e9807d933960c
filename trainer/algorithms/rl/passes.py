"""Packs a rollout's responses into micro-batches, in which they share their prompt."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch

from core.data.balancing import fill_in_order, split_responses
from core.recipe.schema import ComputeSection
from trainer.algorithms.rl.rollout import Group
from trainer.batching.packing import Pack, idle_pack, pack_rows, send
from trainer.models.pretrained import Pretrained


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
