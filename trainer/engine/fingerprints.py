"""What a replay compares for each update. docs/reproducibility.md describes it."""

import hashlib
from collections.abc import Iterable, Sequence

import torch

BLOCK = 1024
SAME_SIZE_INTEGER = {2: torch.int16, 4: torch.int32}
ODD_MULTIPLIER = 0x5851F42D4C957F2D


def batch_digest(row_digests: Iterable[bytes]) -> str:
    """The same on any hardware and number of ranks."""
    return hashlib.sha256(b"".join(row_digests)).hexdigest()[:16]


def combined_checksum(checksums: Iterable[str]) -> str:
    """One checksum for a step's updates. For a single update it is that update's own."""
    return f"{sum(int(each, 16) for each in checksums) % 2**64:016x}"


def measure_gradients(groups: Sequence[Sequence[torch.Tensor]]) -> tuple[torch.Tensor, torch.Tensor]:
    """Each group's squared norm in float64, and an int64 checksum of all their bits. Both stay on the device.

    Both go block by block in the gradients' own type, because a sum in a wider one would first copy them.
    Integer sums wrap, and do not depend on the order in which a kernel adds.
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
    whole = len(flat) // BLOCK * BLOCK
    return [block for block in (flat[:whole].view(-1, BLOCK), flat[whole:][None]) if block.numel()]
