"""Loads the models and runs the HTTP server until it is asked to stop."""

import socket
import sys
import threading
import time
from contextlib import suppress

import torch

from core.base.errors import NoResources, RunFailed
from core.protocol.events import ServerCounts, ServerReady, emit
from core.protocol.job import ServeJob, Serving, by_model
from trainer.runtime.context import RankContext
from trainer.server.connections import MAX_CONNECTIONS, HttpServer, connection_limit
from trainer.server.routes import Service
from trainer.server.served import ServedScorers
from trainer.server.workers import Workers
from trainer.signals.members import load_model
from trainer.stages.inference import sharding_ranks, start_rank

POLL_SECONDS = 0.1
SECONDS_BETWEEN_COUNTS = 10
SWITCH_SECONDS = 0.0005
"""Each of torch's operations gives up the interpreter's lock, and by default waits 5 ms for a busy thread to yield."""


def run_rank(context: RankContext[ServeJob]) -> None:
    job, inputs, heartbeat = context.job, context.inputs, context.heartbeat
    own_rank, _, own_device = start_rank(context)
    peers = sharding_ranks(context)
    scoring, serving = job.scoring, job.serving
    devices = [
        torch.device("cuda", index) if job.gpu_uuids else torch.device("cpu") for index in range(serving.replicas)
    ]
    replicas = []
    with heartbeat.disk_io():
        for rank, device in enumerate([own_device] if peers else devices):
            note = context.notes(not (own_rank or rank))
            models = [
                load_model(job, scoring, each, inputs, device, note, peers) for each in by_model(scoring.by_folder)
            ]
            replicas.append((device, ServedScorers(models, device, scoring, context.run, rank)))
    if peers:
        peers.meet()
        if own_rank:
            peers.meet()  # it lends its shards to the first rank, until that has stopped serving
            return
    sys.setswitchinterval(SWITCH_SECONDS)
    workers = Workers(replicas, job.recipe.compute.max_tokens)
    service = Service(job, replicas[0][1], workers)
    server = HttpServer(service.app(), _listen(serving), connection_limit(), service.tally)
    thread = threading.Thread(target=server.run, daemon=True)
    thread.start()
    emit(context.run.events, ServerReady())
    shown, next_counts, running = ServerCounts(), 0.0, None
    while thread.is_alive():
        thread.join(POLL_SECONDS)
        if peers:
            peers.lockstep.check()
        server.should_exit = context.stop.is_requested()
        # A batch that never ends is a hang, which the watchdog must see: a stop would wait for it forever.
        before, running = running, workers.oldest_running
        if running is None or running != before:
            heartbeat.work()
        is_due = time.monotonic() > next_counts or not thread.is_alive()
        if is_due and (counts := service.tally.counts()) != shown:
            shown, next_counts = counts, time.monotonic() + SECONDS_BETWEEN_COUNTS
            with suppress(OSError):  # a full disk is no reason to stop serving
                emit(context.run.events, counts)
    if not server.should_exit:
        raise RunFailed("the HTTP server ended by itself.", cause="server_ended")
    if peers:
        while workers.oldest_running is not None:
            time.sleep(POLL_SECONDS)
        peers.meet()


def _listen(serving: Serving) -> socket.socket:
    family = socket.AF_INET6 if ":" in serving.host else socket.AF_INET
    try:
        return socket.create_server((serving.host, serving.port), family=family, backlog=MAX_CONNECTIONS)
    except OSError as error:
        problem = f"the server could not listen on port {serving.port}."
        raise NoResources(problem, "Choose another with --port.", cause="port_in_use") from error
