"""Writes and reads one rank's shard of the optimizer's state."""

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

# Bytes reserved for each tensor's entry in the safetensors header, besides its name, and for the header's framing.
HEADER_ROOM = 128


@dataclass(frozen=True)
class ParameterShard:
    """This rank's slice of one flattened parameter, as views of the optimizer's fp32 weights and two Adam moments."""

    parameter: str
    start: int
    master_and_moments: tuple[torch.Tensor, ...]

    @property
    def length(self) -> int:
        return len(self.master_and_moments[0])


def write_shards(shards: Sequence[ParameterShard], folder: Path, rank: int, max_bytes: int) -> dict[str, str]:
    """Writes files of at most `max_bytes`, and returns each one's hash. Only one is in host memory at a time."""
    digests = {}
    for index, pieces in enumerate(_cut_into_files(shards, max_bytes)):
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


def _cut_into_files(shards: Sequence[ParameterShard], max_bytes: int) -> Iterator[dict[str, torch.Tensor]]:
    pieces: dict[str, torch.Tensor] = {}
    room = max_bytes
    for shard in shards:
        done, overhead = 0, HEADER_ROOM + len(shard.parameter)
        while done < shard.length:
            if room < overhead + BYTES_PER_PARAMETER:
                yield pieces
                pieces, room = {}, max_bytes
            length = min(shard.length - done, (room - overhead) // BYTES_PER_PARAMETER)
            piece = pieces[piece_name(shard.parameter, shard.start + done)] = torch.empty(3, length)
            for row, source in zip(piece, shard.master_and_moments, strict=True):
                row.copy_(source[done : done + length])
            done += length
            room -= overhead + length * BYTES_PER_PARAMETER
    if pieces:
        yield pieces


def read_shards(shards: Sequence[ParameterShard], folder: Path) -> None:
    """Fills each shard from the saved slices that overlap it, whatever the number of ranks that wrote them."""
    with ExitStack() as files:
        pieces = defaultdict(list)
        for path in shard_files(folder):
            file = files.enter_context(safe_open(path, "pt"))
            for name in file.keys():  # noqa: SIM118 - not a dict
                parameter, start = parse_piece_name(name)
                pieces[parameter].append((start, file.get_slice(name)))
        for shard in shards:
            filled = 0
            for start, piece in pieces[shard.parameter]:
                first, end = max(start, shard.start), min(start + piece.get_shape()[1], shard.start + shard.length)
                if first < end:
                    for target, row in zip(
                        shard.master_and_moments, piece[:, first - start : end - start], strict=True
                    ):
                        target[first - shard.start : end - shard.start].copy_(row)
                    filled += end - first
            if filled != shard.length:
                raise BadInput(
                    f"{folder.name} lacks part of {shard.parameter}.", "It was saved from a different model."
                )
