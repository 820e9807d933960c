"""Lays rows end to end, each as its shared prefix and then its sequences' remainders, with no padding."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from trainer.data.examples import shared_prefix_length


@dataclass(frozen=True)
class Segments:
    """One row's lengths. They are plain integers, so that attention never waits for the device."""

    prefix: int
    remainders: tuple[int, ...]


@dataclass(frozen=True)
class Pack:
    token_ids: torch.Tensor
    positions: torch.Tensor
    """Each token's position in its own whole sequence."""
    rows: tuple[Segments, ...]
    last_tokens: torch.Tensor
    """Where each sequence ends, row by row."""
    image_slots: torch.Tensor
    pixels: torch.Tensor | None

    def to(self, device: torch.device) -> "Pack":
        tensors = {name: value for name, value in vars(self).items() if isinstance(value, torch.Tensor)}
        return replace(self, **{name: value.to(device) for name, value in tensors.items()})  # type: ignore[arg-type]


def pack_rows(
    rows: Sequence[Sequence[Sequence[int]]], image_token_id: int | None = None, pixels: torch.Tensor | None = None
) -> Pack:
    token_ids: list[int] = []
    positions: list[int] = []
    last_tokens: list[int] = []
    segments = []
    for sequences in rows:
        prefix = shared_prefix_length(sequences)
        token_ids += sequences[0][:prefix]
        positions += range(prefix)
        for sequence in sequences:
            token_ids += sequence[prefix:]
            positions += range(prefix, len(sequence))
            last_tokens.append(len(token_ids) - 1)
        segments.append(Segments(prefix, tuple(len(sequence) - prefix for sequence in sequences)))
    slots = [index for index, token in enumerate(token_ids) if token == image_token_id]
    return Pack(
        token_ids=torch.tensor(token_ids),
        positions=torch.tensor(positions),
        rows=tuple(segments),
        last_tokens=torch.tensor(last_tokens),
        image_slots=torch.tensor(slots, dtype=torch.long),
        pixels=pixels,
    )


def idle_pack() -> Pack:
    """For a rank with no rows. It must still run a backward pass that touches every parameter."""
    return replace(pack_rows([[[0]]]), last_tokens=torch.empty(0, dtype=torch.long))
