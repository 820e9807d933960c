"""This process's rank, device and seeds, the collectives of its process group, and what it ran on."""

import hashlib
import json
import os
import platform
import resource
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed

from core.base.errors import NoResources
from core.base.package_versions import imported_versions
from core.protocol.findings import DecodingKernel, Observation
from core.protocol.job import RankJob
from core.recipe.schema import AttentionKernel, ComputeSection, ElementwiseKernel
from core.stored.run_folder import RunFolder
from trainer.runtime.heartbeat import Heartbeat
from trainer.runtime.lockstep import MEETING, Lockstep
from trainer.runtime.pinning import PINNED
from trainer.runtime.process import RENDEZVOUS, rank_environment

# Long, because the watchdog detects hangs: it can tell a hang from a slow save, and name the rank.
COLLECTIVE_TIMEOUT = timedelta(hours=24)
Item = TypeVar("Item")


@dataclass(frozen=True)
class Ranks:
    rank: int
    count: int
    device: torch.device
    heartbeat: Heartbeat = field(default_factory=Heartbeat)
    lockstep: Lockstep = field(default_factory=Lockstep)
    host_group: Any = None
    """If set, the ranks wait for each other in this group, on the host, where a long wait keeps no GPU busy."""

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    @property
    def backend(self) -> str:
        return "nccl" if self.device.type == "cuda" else "gloo"

    def reach(self, task: int) -> None:
        """Waits for the turn of one of `lockstep`'s tasks, and meanwhile lends this rank's shards to the others."""
        self.lockstep.reach(task, self._exchange)

    def meet(self) -> None:
        """If any weights are sharded, waits until no rank needs this one's shards."""
        if self.lockstep.is_needed:
            self.reach(MEETING)

    def _exchange(self, task: int) -> list[int]:
        tasks = torch.zeros(self.count, dtype=torch.int32)
        tasks[self.rank] = task
        tasks = tasks.to(self.device) if self.host_group is None else tasks
        with self.heartbeat.waiting():
            torch.distributed.all_reduce(tasks, group=self.host_group)
            return tasks.tolist()

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns the sum over all ranks, on the CPU."""
        self.meet()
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


def join_ranks(job: RankJob, heartbeat: Heartbeat) -> Ranks:
    """Joins the process group from the launcher's variables. GPU and CPU runs differ only in device and backend."""
    device = claim_gpu(job.gpu_uuids, int(os.environ["LOCAL_RANK"])) if job.gpu_uuids else torch.device("cpu")
    heartbeat.mark()
    rank, count = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    store = None
    if path := os.environ.get(RENDEZVOUS):
        store = torch.distributed.FileStore(path, count)  # type: ignore[attr-defined]
        store.set_timeout(COLLECTIVE_TIMEOUT)
    ranks = Ranks(rank, count, device, heartbeat)
    torch.distributed.init_process_group(
        ranks.backend, store=store, rank=rank, world_size=count, timeout=COLLECTIVE_TIMEOUT
    )
    return ranks


def gpu_uuid(index: int) -> str:
    return f"GPU-{torch.cuda.get_device_properties(index).uuid}"


def claim_gpu(reserved: list[str], index: int) -> torch.device:
    """Binds this rank to one of the GPUs that the harness reserved."""
    visible = [gpu_uuid(each) for each in range(torch.cuda.device_count())] if torch.cuda.is_available() else []
    if visible != reserved:
        raise NoResources(
            f"the run reserved {', '.join(reserved)}, and CUDA sees {', '.join(visible) or 'no GPU'}.",
            "The container was not given the GPUs (possible with Podman), or CUDA failed to start. Try --runtime venv.",
            cause="gpus_not_visible",
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def configure_torch(compute: ComputeSection) -> None:
    """Makes the settings under which two runs have the same bits."""
    assert compute.threads is not None
    torch.set_num_threads(compute.threads)
    # Not "warn", which would leave attention's backward pass nondeterministic.
    torch.set_deterministic_debug_mode("error" if compute.deterministic else "default")
    if compute.gpus:  # this also tells torch's compiler, which only a GPU uses and which is slow to import
        torch.use_deterministic_algorithms(compute.deterministic)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.backends.cudnn.benchmark = False
    torch.backends.cudnn.allow_tf32 = False
    # cuDNN attention builds a new plan for each shape, and packs vary in shape.
    torch.backends.cuda.enable_cudnn_sdp(False)


def seed_step(seed: int, step: int, rank: int) -> None:
    """Seeds torch from these three values alone, so that no random state carries over from one step to the next."""
    torch.manual_seed(int.from_bytes(hashlib.sha256(f"{seed} {step} {rank}".encode()).digest()[:8]))


def observe(
    job: RankJob,
    run: RunFolder,
    ranks: Ranks,
    trainable_parameters: int,
    attention: AttentionKernel,
    elementwise: ElementwiseKernel,
    decoding: DecodingKernel | None,
) -> None:
    """Records the software, device and peak memory that this rank actually used."""
    on_gpu = ranks.device.type == "cuda"
    Observation(
        rank=ranks.rank,
        python=platform.python_version(),
        packages=imported_versions(),
        backend=ranks.backend,
        device=torch.cuda.get_device_name() if on_gpu else f"CPU ({torch.backends.cpu.get_cpu_capability()})",
        gpu_uuid=gpu_uuid(ranks.device.index) if on_gpu else None,
        threads=torch.get_num_threads(),
        deterministic_algorithms=torch.are_deterministic_algorithms_enabled(),
        attention=attention,
        elementwise=elementwise,
        decoding=decoding,
        settings={name: os.environ.get(name, "") for name in rank_environment(job.recipe.compute)},
        trainable_parameters=trainable_parameters,
        peak_gpu_bytes=torch.cuda.max_memory_reserved() if on_gpu else None,
        peak_host_bytes=resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
        pinned_bytes=PINNED.size,
    ).write(run.observations / f"{ranks.rank}.json")
