"""Settles `compute.gpus`, `.cpu_ranks` and `.threads` from the options and the host."""

import os
import re
from pathlib import Path

from core.base.errors import BadInput
from core.recipe.schema import TINY_MODEL, Recipe
from harness.console.reporter import Reporter
from harness.gpus.availability import survey
from harness.gpus.selection import Wanted, candidates, named_uuids
from harness.launch.options import DeviceOptions

MAX_CPU_THREADS = 16
MAX_THREADS_BESIDE_A_GPU = 4


def resolve_devices(recipe: Recipe, options: DeviceOptions, reporter: Reporter) -> tuple[Recipe, tuple[str, ...]]:
    """The recipe with its devices settled, and the UUIDs of the GPUs that were named."""
    if sum(value is not None for value in (options.gpus, options.gpu_ids, options.cpu_ranks)) > 1:
        raise BadInput("--gpus, --gpu-ids and --cpu-ranks each choose the devices.", "Give only one of them.")
    named: tuple[str, ...] = ()
    if options.gpu_ids is not None:
        named = named_uuids([name.strip() for name in options.gpu_ids.split(",")], survey())
        recipe = recipe.changed("compute", gpus=len(named))
    elif options.gpus is not None:
        recipe = recipe.changed("compute", gpus=options.gpus)
    elif options.cpu_ranks is not None:
        recipe = recipe.changed("compute", gpus=0, cpu_ranks=options.cpu_ranks)
    elif recipe.compute.gpus == "auto":
        recipe = recipe.changed("compute", gpus=_one_gpu_or_none(recipe, options.wait, reporter))

    if recipe.compute.threads is None:
        share = len(os.sched_getaffinity(0)) // recipe.compute.ranks_per_node
        computes_on_host = not recipe.compute.gpus or recipe.compute.offload
        most = MAX_CPU_THREADS if computes_on_host else MAX_THREADS_BESIDE_A_GPU
        recipe = recipe.changed("compute", threads=max(1, min(share, most)))
    return recipe, named


def _one_gpu_or_none(recipe: Recipe, wait: bool, reporter: Reporter) -> int:
    found = survey()
    possible = candidates(Wanted(1, needs_bf16=recipe.train.precision == "bf16"), found)
    if any(wait or gpu.state == "idle" for gpu in possible):
        return 1
    reporter.note(f"Using the CPU: {found.problem or 'no suitable GPU is idle'}.")
    return 0


def note_slow_bf16(recipe: Recipe, hint: str, reporter: Reporter) -> None:
    is_wanted = not recipe.compute.gpus and recipe.train.precision == "bf16" and recipe.model.source != TINY_MODEL
    if is_wanted and not cpu_has_bf16():
        reporter.note(f"warning: this processor has no bf16 instructions, so {hint} is many times faster.")


def cpu_has_bf16() -> bool:
    return bool(re.search(r"\b(avx512|amx)_bf16\b", Path("/proc/cpuinfo").read_text()))
