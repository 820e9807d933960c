"""Computes the batch and gradient fingerprints that a replay compares."""

import hashlib
from collections.abc import Iterable, Sequence

import torch

BLOCK = 1024
SAME_SIZE_INTEGER = {2: torch.int16, 4: torch.int32}
ODD_MULTIPLIER = 0x5851F42D4C957F2D


def batch_digest(row_digests: Iterable[bytes]) -> str:
    """Hashes a step's rows. The result is the same on any hardware and any number of ranks."""
    return hashlib.sha256(b"".join(row_digests)).hexdigest()[:16]


def combined_checksum(checksums: Iterable[str]) -> str:
    """Combines the gradient checksums of a step's updates. A single checksum is returned unchanged."""
    return f"{sum(int(each, 16) for each in checksums) % 2**64:016x}"


def measure_gradients(groups: Sequence[Sequence[torch.Tensor]]) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns each group's squared norm in float64, and an int64 checksum of all the bits. Both stay on the device.

    Both are computed block by block at the gradients' own width, because summing in a wider dtype would copy them.
    Integer sums wrap around, so the checksum does not depend on the order in which a kernel adds.
    """
    norms, sums = [], []
    for parts in groups:
        blocks = [block for part in parts for block in _blocks(part.flatten())]
        block_norms = [torch.linalg.vector_norm(block, dim=1, dtype=torch.float32) for block in blocks]
        norms.append(torch.cat(block_norms).double().square().sum())
        integer = SAME_SIZE_INTEGER[parts[0].element_size()]
        sums += [block.view(integer).sum(1, dtype=integer) for block in blocks]
    by_block = torch.cat(sums).long()
    weights = (2 * torch.arange(len(by_block), device=by_block.device) + 1) * ODD_MULTIPLIER
    return torch.stack(norms), (by_block * weights).sum()


def _blocks(flat: torch.Tensor) -> list[torch.Tensor]:
    end = len(flat) // BLOCK * BLOCK
    return [block for block in (flat[:end].view(-1, BLOCK), flat[end:][None]) if block.numel()]
