"""Adds the rank's memory to each step's metrics. It is appended to a copy of trainer/stages/train.py."""

import resource
from typing import Any

import psutil
import torch

from trainer.training import loop
from trainer.training.loop import record_step


def record_step_with_memory(
    context: Any, loader: Any, state: Any, step: int, measured: dict[str, float], seconds: float
) -> None:
    if torch.cuda.is_initialized():
        held, peak = torch.cuda.memory_reserved(), torch.cuda.max_memory_reserved()
    else:
        held, peak = psutil.Process().memory_info().rss, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    record_step(context, loader, state, step, measured | {"held_bytes": held, "peak_bytes": peak}, seconds)


vars(loop)["record_step"] = record_step_with_memory
