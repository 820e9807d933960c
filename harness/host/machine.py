"""This machine's processor, memory and disks."""

import os
import platform
import re
import shutil
from contextlib import suppress
from pathlib import Path

import psutil
from pydantic import BaseModel

from core.base.documents import OmittedIfNone


class HostRecord(BaseModel, extra="allow"):
    cpu: str
    instructions: OmittedIfNone[str] = None
    """The instruction sets that torch picks its kernels by. VMs give different CPU generations the same name."""
    cores: int
    kernel: str


def describe_host() -> HostRecord:
    described = Path("/proc/cpuinfo").read_text()
    model = re.search(r"^model name\s*: (.*)$", described, re.MULTILINE)
    return HostRecord(
        cpu=model[1] if model else platform.machine(),
        instructions=" ".join(sorted(set(re.findall(r"\b(?:avx2|avx512f|avx512_bf16|amx_bf16)\b", described)))),
        cores=len(os.sched_getaffinity(0)),
        kernel=platform.release(),
    )


def free_disk(path: Path) -> int:
    path = path.absolute()
    return shutil.disk_usage(next(folder for folder in (path, *path.parents) if folder.exists())).free


def host_memory() -> int:
    """Returns the host's total memory, or this job's cgroup limit if that is lower, as under Slurm."""
    limits = [psutil.virtual_memory().total]
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers in ("", "memory"):
            folder = Path("/sys/fs/cgroup", controllers, group.lstrip("/"))
            for level in (folder, *folder.parents):
                with suppress(OSError, ValueError):
                    limits.append(int((level / ("memory.limit_in_bytes" if controllers else "memory.max")).read_text()))
    return min(limits)


def cpu_has_bf16() -> bool:
    return bool(re.search(r"\b(avx512|amx)_bf16\b", Path("/proc/cpuinfo").read_text()))
