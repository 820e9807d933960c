"""Starts this node's ranks under torchrun."""

import os
import socket
import time
from pathlib import Path

from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from trainer.determinism import rank_environment
from trainer.job import Failure, Job
from trainer.run_folder import RunFolder


def launch(job: Job, run: RunFolder, inputs: Path, lock: Path) -> int:
    os.environ.update(rank_environment(job.recipe.compute))
    cluster = job.cluster
    if cluster.nodes == 1:
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    try:
        torchrun.main(
            [
                f"--nnodes={cluster.nodes}",
                f"--node-rank={cluster.node_rank}",
                f"--nproc-per-node={job.recipe.compute.ranks_per_node}",
                f"--master-addr={cluster.master_host}",
                f"--master-port={cluster.master_port or free_port()}",
                *("--module", "trainer", "rank", str(run.root), str(run.node), str(inputs), str(lock)),
            ]
        )
    except ChildFailedError as error:
        print(error)
        # A rank that a signal killed wrote nothing itself, and the others only saw it go.
        for rank, failure in error.failures.items():
            if failure.exitcode < 0 and not (run.failures / f"{rank}.json").exists():
                killed = Failure(
                    time=time.time(), rank=rank, exit_code=1, problem=failure.signal_name(), signal=-failure.exitcode
                )
                killed.write(run.failures / f"{rank}.json")
        return 1
    return 0


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
