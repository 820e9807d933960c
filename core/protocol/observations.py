"""What the trainer reports about the software and devices that it actually ran on."""

from core.base.documents import Document
from core.recipe.schema import AttentionKernel


class InstalledSoftware(Document):
    python: str
    packages_sha256: str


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
