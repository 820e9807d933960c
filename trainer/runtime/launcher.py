"""Starts this node's ranks, and watches them."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress

from core.protocol.events import FULL_DISK_EXIT_CODE, ErrorRecord, Failure
from core.protocol.job import Cluster, RankJob, ServeJob, TrainJob
from core.recipe.schema import ComputeSection
from core.stored.run_folder import RunFolder
from trainer.runtime.heartbeat import BEAT_SECONDS, Beat
from trainer.runtime.process import RENDEZVOUS, rank_environment

POLL_SECONDS, SECONDS_TO_RECORD = 0.05, 3


def launch(job: RankJob, run: RunFolder, arguments: list[str]) -> int:
    os.environ.update(rank_environment(job.recipe.compute))
    cluster = job.cluster if isinstance(job, TrainJob) else Cluster()
    if cluster.nodes == 1:
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    compute = job.recipe.compute
    if isinstance(job, ServeJob) and not compute.is_sharded:  # one server process drives all the devices
        compute = compute.model_copy(update={"gpus": 0, "cpu_ranks": 1})
    threading.Thread(target=_end_if_hung, args=(compute, cluster.nodes, run), daemon=True).start()
    command = ["trainer", "rank", *arguments]
    if cluster.nodes == 1:
        with tempfile.TemporaryDirectory() as private:
            exit_codes = _run_directly(command, compute.ranks_per_node, f"{private}/store")
    else:
        exit_codes = _run_under_torchrun([*cluster.torchrun_options(compute, free_port()), *command])
    # A rank killed by a signal could not record its failure, and the others saw only a lost peer.
    for rank, code in exit_codes.items():
        if code < 0 and not (run.failures / f"{rank}.json").exists():
            named = ErrorRecord(problem=signal.strsignal(-code) or str(-code))
            killed = Failure(time=time.time(), rank=rank, cause="signal", error=named, signal=-code)
            killed.write(run.failures / f"{rank}.json")
    return FULL_DISK_EXIT_CODE if FULL_DISK_EXIT_CODE in exit_codes.values() else int(bool(exit_codes))


def _run_directly(command: list[str], count: int, rendezvous: str) -> dict[int, int]:
    """Returns the exit codes of the ranks that failed. One node needs no agent, which would import torch."""
    shared = {
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1",
        RENDEZVOUS: rendezvous,
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(count)),
    }
    ranks = [
        subprocess.Popen(
            [sys.executable, "-u", "-m", *command],
            env=os.environ | shared | dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)),
            start_new_session=True,
        )
        for rank in range(count)
    ]
    while None in (codes := [each.poll() for each in ranks]) and not any(codes):
        time.sleep(POLL_SECONDS)
    # A rank that lost its peer can exit before that peer has recorded the cause.
    deadline = time.monotonic() + SECONDS_TO_RECORD
    while None in (codes := [each.poll() for each in ranks]) and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
    for process in ranks:  # under NCCL, the others would hang
        process.kill()
        process.wait()
    return {rank: code for rank, code in enumerate(codes) if code}


def _run_under_torchrun(arguments: list[str]) -> dict[int, int]:
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    # torchrun must leave SIGTERM to us, as it requests a checkpoint. Older torch ignores the variable, but would reject
    # the equivalent flag.
    os.environ["PET_SIGNALS_TO_HANDLE"] = "SIGQUIT"
    try:
        torchrun.main(arguments)
    except ChildFailedError as error:
        print(error)
        return {rank: failure.exitcode for rank, failure in error.failures.items()}
    return {}


class Watchdog:
    """Finds hung ranks from their heartbeats, telling them apart from ranks that wait for a peer or a slow disk."""

    def __init__(self, run: RunFolder, nodes: int, ranks_per_node: int, patience_seconds: float, now: float) -> None:
        self._paths = [run.on_node(rank // ranks_per_node).beat_of(rank) for rank in range(nodes * ranks_per_node)]
        self._patience = patience_seconds
        self._beats = [Beat() for _ in self._paths]
        self._last_heard = [now] * len(self._paths)
        self._last_progress = now

    def hung_ranks(self, now: float) -> list[int]:
        for rank, path in enumerate(self._paths):
            with suppress(OSError, ValueError):  # the file is missing or half written
                beat, before = Beat(**json.loads(path.read_text())), self._beats[rank]
                if beat.count != before.count:
                    self._beats[rank], self._last_heard[rank] = beat, now
                    if beat.on_disk or beat.work != before.work:
                        self._last_progress = now
        if now - self._last_progress < self._patience:
            return []
        silent = [rank for rank, heard in enumerate(self._last_heard) if now - heard > self._patience / 2]
        fewest = min(beat.marks for beat in self._beats)
        return silent or [rank for rank, beat in enumerate(self._beats) if beat.marks == fewest]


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
