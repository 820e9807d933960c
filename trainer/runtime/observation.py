"""Records the software, device and peak memory that a rank actually used."""

import os
import platform
import resource

import torch

from core.base.package_versions import imported_versions
from core.protocol.job import Job
from core.protocol.observations import Observation
from core.protocol.run_folder import RunFolder
from core.recipe.schema import AttentionKernel
from trainer.runtime.devices import gpu_uuid
from trainer.runtime.environment import rank_environment
from trainer.runtime.ranks import Ranks


def observe(job: Job, run: RunFolder, ranks: Ranks, trainable_parameters: int, attention: AttentionKernel) -> None:
    on_gpu = ranks.device.type == "cuda"
    Observation(
        rank=ranks.rank,
        python=platform.python_version(),
        packages=imported_versions(),
        backend=torch.distributed.get_backend(),
        device=torch.cuda.get_device_name() if on_gpu else f"CPU ({torch.backends.cpu.get_cpu_capability()})",
        gpu_uuid=gpu_uuid(ranks.device.index) if on_gpu else None,
        threads=torch.get_num_threads(),
        deterministic_algorithms=torch.are_deterministic_algorithms_enabled(),
        attention=attention,
        settings={name: os.environ.get(name, "") for name in rank_environment(job.recipe.compute)},
        trainable_parameters=trainable_parameters,
        peak_gpu_bytes=torch.cuda.max_memory_reserved() if on_gpu else None,
        peak_host_bytes=resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
    ).write(run.observations / f"{ranks.rank}.json")
