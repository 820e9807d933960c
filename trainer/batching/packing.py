"""Packs rows into one sequence with no padding. Each row is its shared prefix, then each response's suffix."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import torch

from core.rows.balancing import shared_prefix_length
from core.rows.examples import Span
from trainer.batching.pixels import ImagePixels

MIN_BORROWED = 8
"""Fewer tokens save less than it costs to attend to them apart."""


@dataclass(frozen=True)
class RowLengths:
    """One row's lengths. They are plain integers, so that attention never waits for the device."""

    prefix: int
    """Without the tokens that it borrows."""
    suffixes: tuple[int, ...]
    image_spans: tuple[Span, ...] = ()
    """Where each run of image tokens starts and ends in the row's sequences, which all have them in common."""
    image_sizes: tuple[tuple[int, int], ...] = ()
    borrowed: tuple[Span, ...] = ()
    """Where in the pack earlier rows have computed this one's first tokens."""

    @property
    def borrowed_tokens(self) -> int:
        return sum(end - start for start, end in self.borrowed)

    @property
    def longest(self) -> int:
        return self.borrowed_tokens + self.prefix + max(self.suffixes)

    @property
    def tokens(self) -> int:
        return self.prefix + sum(self.suffixes)


def sequence_spans(rows: Sequence[RowLengths]) -> Iterator[tuple[Span, list[Span]]]:
    """Yields where in the pack each sequence's own tokens are, and where all its tokens are, its own last.

    A row's prefix counts as its first sequence's own.
    """
    start = 0
    for row in rows:
        prefix = [(start, start + row.prefix)] * bool(row.prefix)
        for index, length in enumerate((row.prefix + row.suffixes[0], *row.suffixes[1:])):
            own, start = (start, start + length), start + length
            yield own, [*row.borrowed, *(prefix if index else ()), own]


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
    """Row by row, without those that a row borrows."""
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
    across_rows: bool = False,
) -> Pack:
    """Packs rows of token sequences.

    `images` is empty, or has each row's. `targets` is empty, or has the spans to predict for each sequence, in order.
    With `across_rows`, a row borrows what an earlier one has computed. Images are the same if they are one object.
    """
    token_ids: list[int] = []
    positions: list[int] = []
    last_tokens: list[int] = []
    predictors: list[int] = []
    predicted: list[int] = []
    lengths, own_images, tree, targets_left = [], [], PrefixTree(), iter(targets)
    for sequences, pixels in zip(rows, images or [()] * len(rows), strict=True):
        prefix, image_spans = shared_prefix_length(sequences), _runs_of(image_token_id, sequences[0])
        start, borrowed = len(token_ids), list[int]()
        if across_rows:
            borrowed = tree.add(sequences[0][:prefix], image_spans, tuple(map(id, pixels)), start)
        places = [*borrowed, *range(start, start + prefix - len(borrowed))]
        token_ids += sequences[0][len(borrowed) : prefix]
        positions += range(len(borrowed), prefix)
        for sequence in sequences:
            suffix_offset = len(token_ids) - prefix
            for start, end in next(targets_left, ()):
                predictors += [places[at] if at < prefix else at + suffix_offset for at in range(start - 1, end - 1)]
                predicted += sequence[start:end]
            token_ids += sequence[prefix:]
            positions += range(prefix, len(sequence))
            last_tokens.append(len(token_ids) - 1)
        suffixes, sizes = tuple(len(sequence) - prefix for sequence in sequences), tuple(each.size for each in pixels)
        lengths.append(RowLengths(prefix - len(borrowed), suffixes, image_spans, sizes, spans_of(borrowed)))
        own_images.append(() if image_spans and len(borrowed) > image_spans[0][0] else tuple(pixels))
    slots = [index for index, token in enumerate(token_ids) if token == image_token_id]
    return Pack(
        token_ids=torch.tensor(token_ids),
        positions=torch.tensor(positions),
        rows=tuple(lengths),
        last_tokens=torch.tensor(last_tokens),
        image_slots=torch.tensor(slots, dtype=torch.long),
        images=tuple(own_images),
        predictors=torch.tensor(predictors, dtype=torch.long),
        predicted=torch.tensor(predicted, dtype=torch.long),
        predicted_counts=tuple(sum(end - start for start, end in spans) for spans in targets),
        sequences=len(last_tokens),
    )


class PrefixTree:
    """Finds a row's first tokens that an earlier row of its pack has computed, such as a system prompt or an image."""

    def __init__(self) -> None:
        self._nodes: dict[tuple[int, Hashable], tuple[int, int]] = {}
        """From a node and a token to the next node, and the first row that reached it."""
        self._places: list[list[int]] = []
        """For each row, where the tokens of its prefix are in the pack."""

    def add(self, prefix: Sequence[int], image_spans: Sequence[Span], images: Hashable, start: int) -> list[int]:
        """Adds a row whose own tokens will start at `start`, and returns the places of those that it borrows.

        `images` identifies all its images. It borrows all of them or none, as a model takes its images whole.
        """
        row, node, lenders = len(self._places), 0, []
        first_image, after_images = (image_spans[0][0], image_spans[-1][1]) if image_spans else (-1, 0)
        for at, token in enumerate(prefix):
            step = node, (token, images) if at == first_image else token
            node, lender = self._nodes.setdefault(step, (len(self._nodes) + 1, row))
            lenders += [lender] if lender != row else []
        count = first_image if first_image < len(lenders) < after_images else len(lenders)
        borrowed = self._places[lenders[count - 1]][:count] if count >= MIN_BORROWED else []
        self._places.append([*borrowed, *range(start, start + len(prefix) - len(borrowed))])
        return borrowed


def spans_of(places: Sequence[int]) -> tuple[Span, ...]:
    """Returns the runs of consecutive places."""
    runs = ([place for _, place in run] for _, run in groupby(enumerate(places), lambda each: each[1] - each[0]))
    return tuple((run[0], run[-1] + 1) for run in runs)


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
