"""Packs rows into one sequence with no padding. Each row is its shared prefix, then each response's suffix."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import torch

from core.data.examples import Span
from core.data.prefixes import shared_prefix_length


@dataclass(frozen=True)
class RowLengths:
    """One row's lengths. They are plain integers, so that attention never waits for the device."""

    prefix: int
    suffixes: tuple[int, ...]
    image_spans: tuple[Span, ...] = ()
    """Where each run of image tokens starts and ends. They are all in the prefix."""

    @property
    def tokens(self) -> int:
        return self.prefix + sum(self.suffixes)


@dataclass(frozen=True)
class ImagePixels:
    """One image, as its model's processor prepares it."""

    values: torch.Tensor
    """Its tiles or patches, along the first dimension."""
    size: tuple[int, int] = (0, 0)
    """Its height and width, for a model that needs them, in that model's unit."""


@dataclass(frozen=True)
class Pack:
    token_ids: torch.Tensor
    positions: torch.Tensor
    """Each token's position in its own full sequence."""
    rows: tuple[RowLengths, ...]
    last_tokens: torch.Tensor
    """The index of each sequence's last token, row by row."""
    image_slots: torch.Tensor
    images: tuple[tuple[ImagePixels, ...], ...]
    """Row by row."""
    predictors: torch.Tensor
    """For a policy: the index of the token before each predicted token, sequence by sequence."""
    predicted: torch.Tensor
    predicted_counts: tuple[int, ...]
    sequences: int
    """How many sequences the network returns outputs for. It is 0 in an idle pack."""

    def to(self, device: torch.device) -> "Pack":
        tensors = {name: value for name, value in vars(self).items() if isinstance(value, torch.Tensor)}
        images = tuple(tuple(replace(each, values=send(each.values, device)) for each in row) for row in self.images)
        sent = {name: send(value, device) for name, value in tensors.items()}
        return replace(self, images=images, **sent)  # type: ignore[arg-type]


def send(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copies a tensor to the device. Pinning it lets the copy start without waiting for the GPU's previous pass."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def pack_rows(
    rows: Sequence[Sequence[Sequence[int]]],
    image_token_id: int | None = None,
    images: Sequence[Sequence[ImagePixels]] = (),
    targets: Sequence[Sequence[Span]] = (),
) -> Pack:
    """Packs rows of token sequences.

    `images` is empty, or has each row's. `targets` is empty, or has the spans to predict for each sequence, in order.
    """
    token_ids: list[int] = []
    positions: list[int] = []
    last_tokens: list[int] = []
    predictors: list[int] = []
    predicted: list[int] = []
    lengths = []
    for sequences in rows:
        prefix, row_start = shared_prefix_length(sequences), len(token_ids)
        token_ids += sequences[0][:prefix]
        positions += range(prefix)
        for sequence in sequences:
            suffix_offset = len(token_ids) - prefix
            for start, end in targets[len(last_tokens)] if targets else ():
                predictors += [at + (row_start if at < prefix else suffix_offset) for at in range(start - 1, end - 1)]
                predicted += sequence[start:end]
            token_ids += sequence[prefix:]
            positions += range(prefix, len(sequence))
            last_tokens.append(len(token_ids) - 1)
        suffixes = tuple(len(sequence) - prefix for sequence in sequences)
        lengths.append(RowLengths(prefix, suffixes, _runs_of(image_token_id, sequences[0])))
    slots = [index for index, token in enumerate(token_ids) if token == image_token_id]
    return Pack(
        token_ids=torch.tensor(token_ids),
        positions=torch.tensor(positions),
        rows=tuple(lengths),
        last_tokens=torch.tensor(last_tokens),
        image_slots=torch.tensor(slots, dtype=torch.long),
        images=tuple(map(tuple, images or [()] * len(rows))),
        predictors=torch.tensor(predictors, dtype=torch.long),
        predicted=torch.tensor(predicted, dtype=torch.long),
        predicted_counts=tuple(sum(end - start for start, end in spans) for spans in targets),
        sequences=len(last_tokens),
    )


def _runs_of(token: int | None, sequence: Sequence[int]) -> tuple[Span, ...]:
    runs, start = [], 0
    for each, run in groupby(sequence if token in sequence else ()):
        end = start + len(list(run))
        runs += [(start, end)] if each == token else []
        start = end
    return tuple(runs)


def newest_tokens(token_ids: torch.Tensor, positions: torch.Tensor) -> Pack:
    """Returns the pack of one step of generation: a token for each response. What came before is in a cache."""
    nothing, each = token_ids[:0], torch.arange(len(token_ids), device=token_ids.device)
    return Pack(token_ids, positions, (), each, nothing, (), nothing, nothing, (), len(token_ids))


def idle_pack() -> Pack:
    """Returns a dummy pack for a rank with no rows, which must still run a backward pass over every parameter."""
    return replace(pack_rows([[[0, 0]]], targets=[[(1, 2)]]), sequences=0)
