"""What the ranks that score, generate and serve have in common. They communicate only to share weights."""

import os
from collections.abc import Iterable
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import torch
from pydantic import BaseModel

from core.protocol.job import RankJob
from trainer.attention.selection import choose_kernel
from trainer.models.backbones.elementwise_selection import choose_elementwise
from trainer.runtime.context import RankContext
from trainer.runtime.deepspeed_import import disable_deepspeed_ops
from trainer.runtime.ranks import Ranks, claim_gpu, configure_torch, join_ranks

SECONDS_BETWEEN_LINES = 10
IDLE_TIMEOUT = timedelta(days=3650)
"""A server's ranks wait for each other for as long as it has no request."""


def start_rank(context: RankContext[RankJob]) -> tuple[int, int, torch.device]:
    """Sets torch up, and returns this rank, the number of ranks and the device."""
    job = context.job
    disable_deepspeed_ops("cuda" if job.gpu_uuids else "cpu")
    configure_torch(job.recipe.compute)
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    device = claim_gpu(job.gpu_uuids, rank) if job.gpu_uuids else torch.device("cpu")
    # Each model chooses its kernel in silence, so any warning is given here.
    choose_kernel(job.recipe, device, context.notes(rank == 0))
    choose_elementwise(job.recipe, device, context.notes(rank == 0), may_compile=False)
    return rank, ranks, device


def sharding_ranks(context: RankContext[RankJob]) -> Ranks | None:
    """Joins the other ranks, if the models are sharded over them. Each must then `meet` the others before it ends."""
    if not context.job.recipe.compute.is_sharded:
        return None
    ranks = join_ranks(context.job, context.heartbeat)
    return replace(ranks, host_group=torch.distributed.new_group(backend="gloo", timeout=IDLE_TIMEOUT))


def on_any_rank(peers: Ranks | None, flag: bool) -> bool:
    """With no peers, each rank goes by its own flag. With them, it lends its shards until all have asked."""
    return peers.any(flag) if peers else flag


def finished_rows(path: Path) -> int:
    """The harness may start a rank's file of results with the whole chunks that an interrupted job finished."""
    path.touch()
    with path.open("rb") as file:
        return sum(1 for _ in file)


def append_results(path: Path, results: Iterable[BaseModel]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.writelines(each.model_dump_json() + "\n" for each in results)
