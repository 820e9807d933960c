"""Adds the rank's memory to each step's metrics. It is appended to a copy of trainer/training/rank.py."""

import resource

import psutil
import torch

from trainer.training import loop

record_step = loop.record_step


def record_step_with_memory(context, loader, state, step, measured, seconds):
    if torch.cuda.is_initialized():
        held, peak = torch.cuda.memory_reserved(), torch.cuda.max_memory_reserved()
    else:
        held, peak = psutil.Process().memory_info().rss, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    record_step(context, loader, state, step, measured | {"held_bytes": held, "peak_bytes": peak}, seconds)


loop.record_step = record_step_with_memory
