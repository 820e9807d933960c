"""This process's place among the ranks: its device, and the group that it joins."""

import os
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed

from trainer.errors import NoResources
from trainer.job import Job

COLLECTIVE_TIMEOUT = timedelta(minutes=30)


@dataclass(frozen=True)
class Ranks:
    rank: int
    count: int
    device: torch.device

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """The sum over all ranks, on the CPU."""
        tensor = tensor.to(self.device)
        torch.distributed.all_reduce(tensor)
        return tensor.cpu()


def join_ranks(job: Job) -> Ranks:
    """Reads torchrun's variables. GPU or CPU changes the device and the backend, and nothing else."""
    device = _claim_gpu(job.gpu_uuids, int(os.environ["LOCAL_RANK"])) if job.gpu_uuids else torch.device("cpu")
    torch.distributed.init_process_group("nccl" if job.gpu_uuids else "gloo", timeout=COLLECTIVE_TIMEOUT)
    return Ranks(torch.distributed.get_rank(), torch.distributed.get_world_size(), device)


def gpu_uuid(index: int) -> str:
    return f"GPU-{torch.cuda.get_device_properties(index).uuid}"


def _claim_gpu(reserved: list[str], index: int) -> torch.device:
    visible = [gpu_uuid(each) for each in range(torch.cuda.device_count())] if torch.cuda.is_available() else []
    if visible != reserved:
        raise NoResources(
            f"the run reserved {', '.join(reserved)}, and CUDA sees {', '.join(visible) or 'no GPU'}.",
            "The engine did not pass the GPUs in (Podman may not), or CUDA failed to start. Try --runtime venv.",
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)
