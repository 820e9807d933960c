"""Reads each GPU's state from NVML. A GPU counts as idle only if NVML positively shows that it is."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Any, Literal

import psutil
import pynvml

from harness.host.paths import OLDEST_DRIVER
from harness.runtimes.base import GpuHost

State = Literal["idle", "busy", "unknown"]
MIB = 2**20
MAX_IDLE_BYTES = 100 * MIB
CAPABILITIES = range(7, 13)
"""The major compute capabilities that the pinned torch has kernels for."""
NVML_ERRORS = (pynvml.NVMLError, pynvml.NVMLLibraryMismatchError)
NOT_OFFERED = (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
EXPLANATIONS = {
    pynvml.NVML_ERROR_LIBRARY_NOT_FOUND: "no NVIDIA driver is installed",
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED: "the NVIDIA driver is not loaded",
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: "the NVIDIA driver was updated and the host needs a reboot",
    pynvml.NVML_ERROR_GPU_IS_LOST: "lost: it has fallen off the bus, and needs a reset",
    pynvml.NVML_ERROR_NO_PERMISSION: "you have no permission to use it",
}


@dataclass(frozen=True)
class Gpu:
    index: int
    state: State
    reason: str
    uuid: str | None = None
    name: str | None = None
    memory_bytes: int | None = None
    capability: tuple[int, int] | None = None


@dataclass(frozen=True)
class GpuSurvey:
    gpus: list[Gpu]
    driver: str | None = None
    problem: str | None = None
    """Why there are no GPUs to list."""
    distances: dict[tuple[int, int], int] = field(default_factory=dict)
    """For each pair of usable GPUs, by index: 0 with NVLink, else NVML's topology level of their common ancestor."""

    @property
    def host(self) -> GpuHost:
        return GpuHost(self.driver, tuple(gpu.name or "" for gpu in self.gpus))


def probe() -> GpuSurvey:
    try:
        with _nvml():
            driver = _optional(pynvml.nvmlSystemGetDriverVersion)
            gpus = [_probe_gpu(index, driver) for index in range(pynvml.nvmlDeviceGetCount())]
            usable = [gpu.index for gpu in gpus if gpu.state != "unknown"]
            distances = {pair: _distance(*pair) for pair in combinations(usable, 2)}
    except NVML_ERRORS as error:
        return GpuSurvey([], problem=_explain(error))
    return GpuSurvey(gpus, driver, None if gpus else "the NVIDIA driver sees no GPU", distances)


def energy_joules(gpus: list[Gpu]) -> list[float | None]:
    """Reads each GPU's energy counter, which starts when the driver is loaded. None where it cannot be read."""
    readings: list[float | None] = [None] * len(gpus)
    with suppress(*NVML_ERRORS), _nvml():
        for position, gpu in enumerate(gpus):
            with suppress(*NVML_ERRORS):
                handle = pynvml.nvmlDeviceGetHandleByIndex(gpu.index)
                readings[position] = pynvml.nvmlDeviceGetTotalEnergyConsumption(handle) / 1000
    return readings


def describe_process(pid: int) -> str:
    try:
        process = psutil.Process(pid)
        return f"{process.username()} ({process.name()}, pid {pid})"
    except (psutil.Error, ValueError):
        return f"pid {pid}"


@contextmanager
def _nvml() -> Iterator[None]:
    pynvml.nvmlInit()
    try:
        yield
    finally:
        with suppress(*NVML_ERRORS):
            pynvml.nvmlShutdown()


def _probe_gpu(index: int, driver: str | None) -> Gpu:
    gpu = Gpu(index, "unknown", "")
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        gpu = replace(gpu, uuid=pynvml.nvmlDeviceGetUUID(handle), name=_optional(pynvml.nvmlDeviceGetName, handle))
        gpu = replace(gpu, capability=_optional(pynvml.nvmlDeviceGetCudaComputeCapability, handle))
        if fault := _fault(handle, gpu, driver):
            return replace(gpu, reason=fault)
        # Version 1 of this query counts the driver's reserved memory as used: 330 to 550 MiB on an idle H100.
        memory = _optional(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2)
        processes = _optional(pynvml.nvmlDeviceGetComputeRunningProcesses, handle)
    except NVML_ERRORS as error:
        return replace(gpu, reason=_explain(error))
    gpu = replace(gpu, memory_bytes=memory.total - memory.reserved if memory else None)
    used = f"{-(-memory.used // MIB):,} MiB used" if memory else "in use"
    if processes:
        users = ", ".join(describe_process(process.pid) for process in processes)
        return replace(gpu, state="busy", reason=f"{used} by {users}")
    if memory is None:
        return replace(gpu, reason="it reports no memory figures, so it cannot be shown to be idle")
    if memory.used > MAX_IDLE_BYTES:
        return replace(gpu, state="busy", reason=f"{used}, and idle means at most {MAX_IDLE_BYTES // MIB}")
    return replace(gpu, state="idle", reason=used)


def _fault(handle: Any, gpu: Gpu, driver: str | None) -> str | None:
    if driver and int(driver.partition(".")[0]) < OLDEST_DRIVER:
        return f"driver {driver} is too old for CUDA 12, which needs {OLDEST_DRIVER} or later"
    if gpu.capability and gpu.capability[0] not in CAPABILITIES:
        major, minor = gpu.capability
        return f"compute capability {major}.{minor} is not supported; the pinned torch has 7.0 to 12.x"
    if _optional(pynvml.nvmlDeviceGetComputeMode, handle) == pynvml.NVML_COMPUTEMODE_PROHIBITED:
        return "its compute mode is prohibited"
    mig_modes = _optional(pynvml.nvmlDeviceGetMigMode, handle)
    if mig_modes and mig_modes[0] == pynvml.NVML_DEVICE_MIG_ENABLE:
        return "it is split by MIG, and training needs a whole GPU"
    uncorrected = pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC
    if errors := _optional(pynvml.nvmlDeviceGetTotalEccErrors, handle, *uncorrected):
        return f"it has {errors} uncorrected ECC errors, and needs a reset"
    return None


def _distance(first: int, second: int) -> int:
    with suppress(*NVML_ERRORS):
        handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in (first, second)]
        nvlink = _optional(pynvml.nvmlDeviceGetP2PStatus, *handles, pynvml.NVML_P2P_CAPS_INDEX_NVLINK)
        return 0 if nvlink == pynvml.NVML_P2P_STATUS_OK else int(pynvml.nvmlDeviceGetTopologyCommonAncestor(*handles))
    return int(pynvml.NVML_TOPOLOGY_SYSTEM)


def _optional(query: Callable[..., Any], *arguments: Any) -> Any:
    """Runs an NVML query, and returns None if this GPU or driver does not support it. Other errors are raised."""
    try:
        return query(*arguments)
    except pynvml.NVMLError as error:
        if error.value in NOT_OFFERED:
            return None
        raise


def _explain(error: Exception) -> str:
    return EXPLANATIONS.get(getattr(error, "value", None), f"NVML cannot read it: {error}")
