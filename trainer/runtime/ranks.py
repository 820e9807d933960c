"""This process's rank and device, and the collectives of its process group."""

import json
import os
from dataclasses import dataclass, field
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed

from core.protocol.job import Job
from trainer.runtime.devices import claim_gpu
from trainer.runtime.environment import RENDEZVOUS
from trainer.runtime.heartbeat import Heartbeat

# Long, because the watchdog detects hangs: it can tell a hang from a slow save, and name the rank.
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
        """Returns the sum over all ranks, on the CPU."""
        tensor = tensor.to(self.device)
        self.heartbeat.mark()
        torch.distributed.all_reduce(tensor)
        return tensor.cpu()

    def any(self, flag: bool) -> bool:
        """Whether any rank's flag is set."""
        return bool(self.sum(torch.tensor(int(flag))))

    def gather(self, item: Item) -> list[Item]:
        """Returns every rank's item. Items are sent as JSON, because torch's object gather unpickles a peer's data."""
        encoded = torch.tensor(list(json.dumps(item).encode()), dtype=torch.int32)
        lengths = torch.zeros(self.count, dtype=torch.int32)
        lengths[self.rank] = len(encoded)
        pieces = [torch.zeros(length, dtype=torch.int32) for length in self.sum(lengths).tolist()]
        pieces[self.rank] = encoded
        together = self.sum(torch.cat(pieces)).split([len(piece) for piece in pieces])
        return [json.loads(bytes(piece.tolist())) for piece in together]


def join_ranks(job: Job, heartbeat: Heartbeat) -> Ranks:
    """Joins the process group from the launcher's variables. GPU and CPU runs differ only in device and backend."""
    device = claim_gpu(job.gpu_uuids, int(os.environ["LOCAL_RANK"])) if job.gpu_uuids else torch.device("cpu")
    heartbeat.mark()
    rank, count = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    store = None
    if path := os.environ.get(RENDEZVOUS):
        store = torch.distributed.FileStore(path, count)  # type: ignore[attr-defined]
        store.set_timeout(COLLECTIVE_TIMEOUT)
    backend = "nccl" if job.gpu_uuids else "gloo"
    torch.distributed.init_process_group(backend, store=store, rank=rank, world_size=count, timeout=COLLECTIVE_TIMEOUT)
    return Ranks(rank, count, device, heartbeat)
