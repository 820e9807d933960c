"""Turns other libraries' exceptions into errors that a user can act on."""

import errno
import os

from core.base.errors import NoResources, RunFailed, ScorewrightError


def explain(error: Exception) -> ScorewrightError:
    """Converts any exception to a user-facing error. Torch's are matched by name, as core must not import torch."""
    if isinstance(error, ScorewrightError):
        return error
    kind, text = type(error).__name__, str(error).strip()
    summary = f"{kind}: {text}"
    if kind == "OutOfMemoryError" or "CUDA error: out of memory" in text:
        return NoResources(
            f"the GPU ran out of memory. {text.splitlines()[0]}",
            "Lower compute.micro_batch_tokens, raise compute.recompute_layers, or use more GPUs.",
        )
    if isinstance(error, MemoryError) or "can't allocate memory" in text:
        return NoResources("the host ran out of memory.", "Use fewer ranks, or lower compute.micro_batch_tokens.")
    return full_disk(summary) if is_full_disk(error) else RunFailed(summary)


def is_full_disk(error: Exception) -> bool:
    """safetensors and tokenizers raise errors that have the system's message, and no number."""
    numbers = errno.ENOSPC, errno.EDQUOT
    return getattr(error, "errno", None) in numbers or any(os.strerror(each) in str(error) for each in numbers)


def full_disk(detail: str) -> NoResources:
    return NoResources(f"the disk is full. {detail}", "Free some space, or put the run elsewhere with --out.")
