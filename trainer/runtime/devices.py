"""Binds a rank to one of the GPUs that the harness reserved."""

import torch
import torch.distributed

from core.base.errors import NoResources


def gpu_uuid(index: int) -> str:
    return f"GPU-{torch.cuda.get_device_properties(index).uuid}"


def claim_gpu(reserved: list[str], index: int) -> torch.device:
    visible = [gpu_uuid(each) for each in range(torch.cuda.device_count())] if torch.cuda.is_available() else []
    if visible != reserved:
        raise NoResources(
            f"the run reserved {', '.join(reserved)}, and CUDA sees {', '.join(visible) or 'no GPU'}.",
            "The container was not given the GPUs (possible with Podman), or CUDA failed to start. Try --runtime venv.",
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)
