"""The receipt's description of the machine that an attempt ran on."""

import os
import platform
import re
from pathlib import Path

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
