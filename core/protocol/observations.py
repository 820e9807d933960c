"""What the trainer reports about the software and devices that it actually ran on."""

import platform
from pathlib import Path
from typing import Self

from core.base.documents import Document
from core.base.hashing import sha256_of_listing
from core.base.package_versions import installed_versions
from core.recipe.schema import AttentionKernel


class InstalledSoftware(Document):
    python: str
    packages_sha256: str

    @classmethod
    def of_this_python(cls, lock: Path) -> Self:
        return cls(python=platform.python_version(), packages_sha256=sha256_of_listing(installed_versions(lock)))


class Observation(Document):
    """One rank's actual software, device and settings, which may differ from what the harness asked for."""

    rank: int
    python: str
    packages: dict[str, str]
    backend: str
    device: str
    gpu_uuid: str | None
    threads: int
    deterministic_algorithms: bool
    attention: AttentionKernel = "plain"
    settings: dict[str, str]
    trainable_parameters: int
    peak_gpu_bytes: int | None = None
    peak_host_bytes: int | None = None
