"""Starts this node's ranks under torchrun, and watches them."""

import os
import socket
import threading
import time

from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from core.protocol.failure import FULL_DISK_EXIT_CODE, ErrorRecord, Failure
from core.protocol.job import Job
from core.protocol.run_folder import RunFolder
from core.protocol.torchrun import torchrun_options
from core.recipe.schema import ComputeSection
from trainer.runtime.determinism import rank_environment
from trainer.runtime.heartbeat import BEAT_SECONDS
from trainer.runtime.watchdog import Watchdog


def launch(job: Job, run: RunFolder, arguments: list[str]) -> int:
    os.environ.update(rank_environment(job.recipe.compute))
    cluster = job.cluster
    if cluster.nodes == 1:
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    compute = job.recipe.compute
    if job.scoring and job.scoring.serving:  # one server process drives all the devices
        compute = compute.model_copy(update={"gpus": 0, "cpu_ranks": 1})
    threading.Thread(target=_end_if_hung, args=(compute, cluster.nodes, run), daemon=True).start()
    options = torchrun_options(cluster, compute, free_port())
    # torchrun must leave SIGTERM to us, as it requests a checkpoint. Older torch ignores the variable, but would reject
    # the equivalent flag.
    os.environ["PET_SIGNALS_TO_HANDLE"] = "SIGQUIT"
    try:
        torchrun.main([*options, "trainer", "rank", *arguments])
    except ChildFailedError as error:
        print(error)
        # A rank killed by a signal could not record its failure, and the others saw only a lost peer.
        for rank, failure in error.failures.items():
            if failure.exitcode < 0 and not (run.failures / f"{rank}.json").exists():
                named = ErrorRecord(problem=failure.signal_name())
                killed = Failure(
                    time=failure.timestamp, rank=rank, cause="signal", error=named, signal=-failure.exitcode
                )
                killed.write(run.failures / f"{rank}.json")
        exit_codes = [failure.exitcode for failure in error.failures.values()]
        return FULL_DISK_EXIT_CODE if FULL_DISK_EXIT_CODE in exit_codes else 1
    return 0


def _end_if_hung(compute: ComputeSection, nodes: int, run: RunFolder) -> None:
    watchdog = Watchdog(run, nodes, compute.ranks_per_node, 60 * compute.hang_minutes, time.monotonic())
    while not (hung := watchdog.hung_ranks(time.monotonic())):
        time.sleep(BEAT_SECONDS)
    who = f"rank {hung[0]}" if len(hung) == 1 else f"one of the ranks {', '.join(map(str, hung))}"
    problem = f"{who} hung: the run made no progress for {compute.hang_minutes:g} min."
    hint = "If one micro-batch really takes that long, raise compute.hang_minutes."
    try:
        error = ErrorRecord(problem=problem, hint=hint)
        Failure(time=time.time(), rank=None, cause="hang", error=error).write(run.failures / "hang.json")
    finally:
        os._exit(1)  # the ranks die with this process


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
