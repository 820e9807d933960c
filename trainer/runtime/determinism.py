"""The settings and seeds that make two runs bit-identical."""

import hashlib

import torch

from core.recipe.schema import ComputeSection


def rank_environment(compute: ComputeSection) -> dict[str, str]:
    """Returns environment variables that libraries read on import, so they must be set before a rank starts."""
    settings = {
        "OMP_NUM_THREADS": str(compute.threads),
        "MKL_NUM_THREADS": str(compute.threads),
        "PYTHONHASHSEED": "0",
        "TOKENIZERS_PARALLELISM": "false",
    }
    if compute.gpus == 0:
        # Keeps glibc from returning every large tensor to the kernel, which costs a third of a step.
        settings |= {"MALLOC_MMAP_THRESHOLD_": str(1 << 30), "MALLOC_TRIM_THRESHOLD_": str(1 << 32)}
    else:
        # Packs vary in size, which would fragment the CUDA allocator's fixed-size segments.
        settings["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"
    if compute.gpus != 0 and compute.deterministic:
        settings |= {"CUBLAS_WORKSPACE_CONFIG": ":4096:8", "NCCL_ALGO": "Ring", "NCCL_NVLS_ENABLE": "0"}
    return settings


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
