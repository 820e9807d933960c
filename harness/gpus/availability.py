"""Finds the GPUs available to this user: those that NVML shows idle, minus the reserved and hidden ones."""

import os
from dataclasses import replace

from harness.gpus.locks import holder_of
from harness.gpus.probe import Gpu, Survey, probe
from harness.runtimes.registry import all_runtimes


def survey() -> Survey:
    found = probe()
    if not found.gpus:
        return found
    in_use = {uuid: holder for runtime in all_runtimes() for uuid, holder in runtime.gpus_in_use().items()}
    visible = visible_indices(found.gpus)
    return replace(found, gpus=[_judge(gpu, visible, in_use) for gpu in found.gpus])


def _judge(gpu: Gpu, visible: set[int], in_use: dict[str, str]) -> Gpu:
    if gpu.uuid and (holder := holder_of(gpu.uuid) or in_use.get(gpu.uuid)):
        return replace(gpu, state="busy", reason=f"reserved by {holder}")
    if gpu.index not in visible and gpu.state == "idle":
        return replace(gpu, state="unknown", reason="outside CUDA_VISIBLE_DEVICES, so it may be allocated to others")
    return gpu


def find_gpu(name: str, gpus: list[Gpu]) -> Gpu | None:
    """Finds a GPU by its nvidia-smi index, its UUID or a unique prefix of its UUID."""
    if name.isdecimal():
        matches = [gpu for gpu in gpus if gpu.index == int(name)]
    else:
        matches = [gpu for gpu in gpus if name.startswith("GPU-") and gpu.uuid and gpu.uuid.startswith(name)]
    return matches[0] if len(matches) == 1 else None


def visible_indices(gpus: list[Gpu]) -> set[int]:
    """Applies CUDA_VISIBLE_DEVICES, which NVML ignores. As in CUDA, the list ends at the first invalid entry."""
    names = os.environ.get("CUDA_VISIBLE_DEVICES")
    if names is None:
        # Slurm sets the variable in every job that was given GPUs.
        return set() if "SLURM_JOB_ID" in os.environ else {gpu.index for gpu in gpus}
    visible = set()
    for name in names.split(","):
        if (gpu := find_gpu(name.strip(), gpus)) is None:
            break
        visible.add(gpu.index)
    return visible
