"""This process's place among the ranks: its device, and the group that it joins."""

import json
import os
from dataclasses import dataclass, field
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed

from core.protocol.job import Job
from trainer.runtime.devices import claim_gpu
from trainer.runtime.heartbeat import Heartbeat

# Hangs are the watchdog's to find, since it can tell them from a slow save and name the rank.
COLLECTIVE_TIMEOUT = timedelta(hours=24)
Item = TypeVar("Item")


@dataclass(frozen=True)
class Ranks:
    rank: int
    count: int
    device: torch.device
    heartbeat: Heartbeat = field(default_factory=Heartbeat)

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """The sum over all ranks, on the CPU."""
        tensor = tensor.to(self.device)
        self.heartbeat.mark()
        torch.distributed.all_reduce(tensor)
        return tensor.cpu()

    def any(self, flag: bool) -> bool:
        """Whether any rank's flag is set."""
        return bool(self.sum(torch.tensor(int(flag))))

    def gather(self, item: Item) -> list[Item]:
        """Every rank's item, which must be JSON: torch's own gather of objects unpickles what a peer sends."""
        encoded = torch.tensor(list(json.dumps(item).encode()), dtype=torch.int32)
        lengths = torch.zeros(self.count, dtype=torch.int32)
        lengths[self.rank] = len(encoded)
        pieces = [torch.zeros(length, dtype=torch.int32) for length in self.sum(lengths).tolist()]
        pieces[self.rank] = encoded
        together = self.sum(torch.cat(pieces)).split([len(piece) for piece in pieces])
        return [json.loads(bytes(piece.tolist())) for piece in together]


def join_ranks(job: Job, heartbeat: Heartbeat) -> Ranks:
    """Reads torchrun's variables. GPU or CPU changes the device and the backend, and nothing else."""
    device = claim_gpu(job.gpu_uuids, int(os.environ["LOCAL_RANK"])) if job.gpu_uuids else torch.device("cpu")
    heartbeat.mark()
    torch.distributed.init_process_group("nccl" if job.gpu_uuids else "gloo", timeout=COLLECTIVE_TIMEOUT)
    return Ranks(torch.distributed.get_rank(), torch.distributed.get_world_size(), device, heartbeat)
