"""Writes and reads one rank's share of the optimizer's state."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save

from core.base.errors import BadInput
from core.protocol.checkpoint import BYTES_PER_PARAMETER, parse_piece_name, piece_name, shard_files

# Room for a piece's line in the safetensors header, beside its name, and for the header's own frame.
HEADER_ROOM = 128


@dataclass(frozen=True)
class ParameterShard:
    """The part of one flattened parameter that this rank holds, as views of the optimizer's own tensors."""

    parameter: str
    start: int
    master_and_moments: tuple[torch.Tensor, ...]

    @property
    def length(self) -> int:
        return len(self.master_and_moments[0])


def write_shards(shares: Sequence[ParameterShard], folder: Path, rank: int, max_bytes: int) -> dict[str, str]:
    """Returns each file's hash. Only one shard is in host memory at a time."""
    digests = {}
    for index, pieces in enumerate(_cut_into_shards(shares, max_bytes)):
        name = f"rank-{rank}-{index:05}.safetensors"
        content = save(pieces)
        pieces.clear()
        with (folder / name).open("wb") as file:
            file.write(content)
            digests[name] = hashlib.sha256(content).hexdigest()
            file.flush()
            os.fsync(file.fileno())
        del content
    return digests


def _cut_into_shards(shares: Sequence[ParameterShard], max_bytes: int) -> Iterator[dict[str, torch.Tensor]]:
    pieces: dict[str, torch.Tensor] = {}
    room = max_bytes
    for share in shares:
        done, overhead = 0, HEADER_ROOM + len(share.parameter)
        while done < share.length:
            if room < overhead + BYTES_PER_PARAMETER:
                yield pieces
                pieces, room = {}, max_bytes
            length = min(share.length - done, (room - overhead) // BYTES_PER_PARAMETER)
            piece = pieces[piece_name(share.parameter, share.start + done)] = torch.empty(3, length)
            for row, source in zip(piece, share.master_and_moments, strict=True):
                row.copy_(source[done : done + length])
            done += length
            room -= overhead + length * BYTES_PER_PARAMETER
    if pieces:
        yield pieces


def read_shards(shares: Sequence[ParameterShard], folder: Path) -> None:
    """Fills each share from whichever pieces overlap it, however many ranks wrote them."""
    with ExitStack() as files:
        pieces = defaultdict(list)
        for path in shard_files(folder):
            file = files.enter_context(safe_open(path, "pt"))
            for name in file.keys():  # noqa: SIM118 - it is no dict
                parameter, start = parse_piece_name(name)
                pieces[parameter].append((start, file.get_slice(name)))
        for share in shares:
            filled = 0
            for start, piece in pieces[share.parameter]:
                first, end = max(start, share.start), min(start + piece.get_shape()[1], share.start + share.length)
                if first < end:
                    for target, row in zip(
                        share.master_and_moments, piece[:, first - start : end - start], strict=True
                    ):
                        target[first - share.start : end - share.start].copy_(row)
                    filled += end - first
            if filled != share.length:
                raise BadInput(f"{folder.name} does not hold all of {share.parameter}.", "It is from another model.")
