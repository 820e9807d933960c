"""Decides where a model will run: on which devices, with how many threads, and in which runtime."""

import os

from pydantic import BaseModel

from core.base.errors import BadInput
from core.recipe.schema import Precision, Recipe
from harness.host.machine import cpu_has_bf16
from harness.launch.gpus import GpuRequirements, GpusBusy, candidates, choose, named_uuids, survey
from harness.launch.nvml import probe
from harness.launch.options import DeviceOptions
from harness.report.reporter import Reporter
from harness.runtimes.base import GpuHost
from harness.runtimes.choices import RuntimeChoice
from harness.runtimes.registry import check_runtime

MAX_CPU_THREADS = 16
MAX_THREADS_BESIDE_A_GPU = 4


class Placement(BaseModel):
    """The placement choices that are not in the recipe, whose `compute.*` has the numbers of GPUs and threads."""

    runtime: RuntimeChoice = "auto"
    allow_unpinned: bool = False
    wait: bool = False
    named_gpus: tuple[str, ...] = ()
    preferred_gpus: tuple[str, ...] = ()

    def gpu_requirements(self, recipe: Recipe, memory_bytes: int = 0) -> GpuRequirements:
        count, needs_bf16 = recipe.compute.gpus, recipe.train.precision == "bf16"
        assert count != "auto"
        return GpuRequirements(count, self.named_gpus, self.preferred_gpus, needs_bf16, memory_bytes)

    def check_available(self, recipe: Recipe) -> None:
        """Refuses early if the GPUs or the named runtime are unavailable. It reserves and builds nothing."""
        if recipe.compute.gpus:
            try:
                choose(self.gpu_requirements(recipe), survey())
            except GpusBusy:
                if not self.wait:
                    raise
        check_runtime(self.runtime, self.allow_unpinned, gpu_host_for(recipe))


def gpu_host_for(recipe: Recipe) -> GpuHost | None:
    return probe().host if recipe.compute.gpus else None


def place(recipe: Recipe, options: DeviceOptions, reporter: Reporter) -> tuple[Recipe, Placement]:
    """Returns the recipe with its devices, threads and precision resolved, and the placement."""
    if sum(value is not None for value in (options.gpus, options.gpu_ids, options.cpu_ranks)) > 1:
        raise BadInput(
            "--gpus, --gpu-ids and --cpu-ranks each choose the devices.",
            "Give only one of them.",
            cause="several_device_flags",
        )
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

    if recipe.train.precision == "auto":
        recipe = recipe.changed("train", precision=_fastest_precision(recipe, named, reporter))
    if recipe.compute.threads is None:
        cores_per_rank = len(os.sched_getaffinity(0)) // recipe.compute.ranks_per_node
        computes_on_host = not recipe.compute.gpus or recipe.compute.offload
        limit = MAX_CPU_THREADS if computes_on_host else MAX_THREADS_BESIDE_A_GPU
        recipe = recipe.changed("compute", threads=max(1, min(cores_per_rank, limit)))
    return recipe, Placement(
        runtime=options.runtime, allow_unpinned=options.allow_unpinned, wait=options.wait, named_gpus=named
    )


def _one_gpu_or_none(recipe: Recipe, wait: bool, reporter: Reporter) -> int:
    found = survey()
    possible = candidates(GpuRequirements(1, needs_bf16=recipe.train.precision == "bf16"), found)
    if recipe.train.precision == "auto":  # it will be bf16 if any GPU has that, so only those count then
        possible = candidates(GpuRequirements(1, needs_bf16=True), found) or possible
    if any(wait or gpu.state == "idle" for gpu in possible):
        return 1
    reporter.note(f"Using the CPU: {found.problem or 'no suitable GPU is idle'}.")
    return 0


def _fastest_precision(recipe: Recipe, named: tuple[str, ...], reporter: Reporter) -> Precision:
    """GPUs that are not here, as in a plan for another host, are taken to have bf16."""
    if recipe.compute.gpus:
        count, found = recipe.compute.ranks_per_node, survey()
        usable, with_bf16 = (
            candidates(GpuRequirements(count, named, needs_bf16=each), found) for each in (False, True)
        )
        has_bf16 = len(with_bf16) >= count or len(usable) < count
    else:
        has_bf16 = cpu_has_bf16()
    if not has_bf16:
        reporter.note(
            f"Using fp32: the {'GPUs have' if recipe.compute.gpus else 'processor has'} no bf16 instructions."
        )
    return "bf16" if has_bf16 else "fp32"


def note_slow_bf16(recipe: Recipe, hint: str, reporter: Reporter) -> None:
    if not recipe.compute.gpus and recipe.train.precision == "bf16" and not cpu_has_bf16():
        reporter.note(f"warning: this processor has no bf16 instructions, so {hint} is many times faster.")
