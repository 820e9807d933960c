"""The settings and seeds that make two runs bit-identical."""

import hashlib

import torch

from core.recipe.schema import ComputeSection


def configure_torch(compute: ComputeSection) -> None:
    assert compute.threads is not None
    torch.set_num_threads(compute.threads)
    # Not warn_only, which would leave attention's backward pass nondeterministic.
    torch.use_deterministic_algorithms(compute.deterministic)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.backends.cudnn.benchmark = False
    torch.backends.cudnn.allow_tf32 = False
    # cuDNN attention builds a new plan for each shape, and packs vary in shape.
    torch.backends.cuda.enable_cudnn_sdp(False)


def seed_step(seed: int, step: int, rank: int) -> None:
    """Seeds torch from these three values alone, so that no random state carries over from one step to the next."""
    torch.manual_seed(int.from_bytes(hashlib.sha256(f"{seed} {step} {rank}".encode()).digest()[:8]))
