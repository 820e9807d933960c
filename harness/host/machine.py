"""This machine's processor, memory and disks."""

import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

import psutil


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


def size_on_disk(folder: Path) -> int:
    """Returns the bytes of the files in a folder, without following links."""
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):  # a live run deletes files
                total += Path(parent, name).lstat().st_size
    return total
