"""Errors that are meant for the user. Each says what is wrong and how to fix it, and carries its exit code."""

import errno
import os
from typing import ClassVar


class ScorewrightError(Exception):
    """`problem` and `hint` are for people, and may be reworded. Code and tests go by `cause`, such as `not_json`."""

    exit_code: ClassVar[int] = 1

    def __init__(self, problem: str, hint: str = "", *, cause: str) -> None:
        super().__init__(problem)
        self.problem, self.hint, self.cause = problem, hint, cause


class RunFailed(ScorewrightError):
    """The run failed, or `verify`, `replay` or `diff` found a difference."""

    exit_code = 1


class BadInput(ScorewrightError):
    """Bad input, such as an invalid recipe or data, a pin mismatch, or an existing run folder."""

    exit_code = 2
    names_its_set = False
    """Whether it has been reworded to name the data set of a mix that it is about."""


class NoResources(ScorewrightError):
    """Resources are unavailable: busy GPUs, no Docker engine, or too little disk or memory."""

    exit_code = 3


class Stopped(ScorewrightError):
    """The run was stopped before its end, and can be resumed."""

    exit_code = 4


class Interrupted(ScorewrightError):
    """Ctrl-C."""

    exit_code = 130


def listing(problems: list[str], limit: int = 10) -> str:
    """Joins the first `limit` problems, one per line, and adds a count of the rest."""
    hidden = [f"... and {len(problems) - limit:,} more."] if len(problems) > limit else []
    return "\n".join(problems[:limit] + hidden)


def explain(error: Exception) -> ScorewrightError:
    """Converts any exception to a user-facing error. Torch's are matched by name, as core must not import torch."""
    if isinstance(error, ScorewrightError):
        return error
    kind, text = type(error).__name__, str(error).strip()
    summary = f"{kind}: {text}"
    if kind == "OutOfMemoryError" or "CUDA error: out of memory" in text:
        return NoResources(
            f"the GPU ran out of memory. {''.join(text.splitlines()[:1])}",
            "Lower compute.micro_batch_tokens, raise compute.recompute_layers, or use more GPUs.",
            cause="gpu_memory",
        )
    if isinstance(error, MemoryError) or "can't allocate memory" in text:
        return NoResources(
            "the host ran out of memory.", "Use fewer ranks, or lower compute.micro_batch_tokens.", cause="host_memory"
        )
    return full_disk(summary) if is_full_disk(error) else RunFailed(summary, cause="crash")


def is_full_disk(error: Exception) -> bool:
    """safetensors and tokenizers raise errors that have the system's message, and no number."""
    numbers = errno.ENOSPC, errno.EDQUOT
    return getattr(error, "errno", None) in numbers or any(os.strerror(each) in str(error) for each in numbers)


def full_disk(detail: str) -> NoResources:
    return NoResources(
        f"the disk is full. {detail}", "Free some space, or put the run elsewhere with --out.", cause="full_disk"
    )
