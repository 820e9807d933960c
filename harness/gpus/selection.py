"""Picks the GPUs for a run from a survey."""

from dataclasses import dataclass
from itertools import combinations

from core.base.errors import BadInput, NoResources
from harness.console.units import plural
from harness.gpus.availability import find_gpu, visible_indices
from harness.gpus.probe import Gpu, Survey


class GpusBusy(NoResources):
    """There are enough suitable GPUs, but some are in use. Waiting can fix this."""


@dataclass(frozen=True)
class GpuRequirements:
    count: int
    uuids: tuple[str, ...] = ()
    preferred: tuple[str, ...] = ()
    """The UUIDs of the GPUs that a resumed run used before."""
    needs_bf16: bool = False
    memory_bytes: int = 0


def named_uuids(names: list[str], found: Survey) -> tuple[str, ...]:
    _refuse_without_gpus(found)
    uuids: list[str] = []
    for name in names:
        gpu = find_gpu(name, found.gpus)
        if gpu is None:
            raise BadInput(f"--gpu-ids: {name!r} does not name one GPU.", "`scorewright gpus` lists indices and UUIDs.")
        if gpu.uuid is None:
            raise NoResources(f"GPU {gpu.index}: {gpu.reason}.", "Choose another; `scorewright gpus` lists them.")
        if gpu.uuid in uuids:
            raise BadInput(f"--gpu-ids names GPU {gpu.index} twice.")
        uuids.append(gpu.uuid)
    return tuple(uuids)


def candidates(wanted: GpuRequirements, found: Survey) -> list[Gpu]:
    """Returns the visible GPUs that meet the requirements, whether idle or busy."""
    visible = visible_indices(found.gpus)
    return [gpu for gpu in _asked(wanted, found) if gpu.index in visible and _why_unsuitable(gpu, wanted) is None]


def choose(wanted: GpuRequirements, found: Survey) -> list[Gpu]:
    """Picks idle GPUs: the preferred ones if possible, else a set of one model whose slowest link is fastest."""
    _refuse_without_gpus(found)
    possible = candidates(wanted, found)
    idle = [gpu for gpu in possible if gpu.state == "idle"]
    if len(idle) >= wanted.count:
        return list(min(combinations(idle, wanted.count), key=lambda gpus: _sort_key(gpus, wanted, found)))
    lines = [f"the run needs {plural(wanted.count, 'idle GPU')}, and {len(idle)} can be used."]
    lines += [
        f"GPU {gpu.index}: {_why_unsuitable(gpu, wanted) or gpu.reason}"
        for gpu in _asked(wanted, found)
        if gpu not in idle
    ]
    if len(possible) >= wanted.count:
        raise GpusBusy("\n".join(lines), "Add --wait to queue for them, or choose others with --gpus or --gpu-ids.")
    raise NoResources("\n".join(lines), "Ask for fewer with --gpus, or train on the CPU with --cpu-ranks.")


def _asked(wanted: GpuRequirements, found: Survey) -> list[Gpu]:
    return [gpu for gpu in found.gpus if not wanted.uuids or gpu.uuid in wanted.uuids]


def _why_unsuitable(gpu: Gpu, wanted: GpuRequirements) -> str | None:
    if gpu.state == "unknown":
        return gpu.reason
    if wanted.needs_bf16 and gpu.capability and gpu.capability[0] < 8:
        return f"{gpu.name} has no bf16; set train.precision=fp32 to use it"
    if gpu.memory_bytes and gpu.memory_bytes < wanted.memory_bytes:
        return f"{gpu.name} has too little memory for this run"
    return None


def _sort_key(gpus: tuple[Gpu, ...], wanted: GpuRequirements, found: Survey) -> tuple[int, ...]:
    links = [found.distances[first.index, second.index] for first, second in combinations(gpus, 2)]
    not_preferred = sum(gpu.uuid not in wanted.preferred for gpu in gpus)
    return not_preferred > 0, len({gpu.name for gpu in gpus}), max(links, default=0), sum(links), not_preferred


def _refuse_without_gpus(found: Survey) -> None:
    if not found.gpus:
        raise NoResources(
            f"the run needs GPUs, and {found.problem}.", "Use a GPU host, or train on the CPU with --cpu-ranks 2."
        )
