"""Loads the models and runs the HTTP server until it is asked to stop."""

import threading
import time
from typing import Any

import torch
import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse

from core.base.errors import NoResources
from core.protocol.events import ServerReady, emit
from trainer.models.loaded_member import LoadedMember
from trainer.runtime.context import RankContext
from trainer.scoring.requests import Refused
from trainer.scoring.routes import Service
from trainer.scoring.workers import Workers

SECONDS_TO_FINISH = 20


def serve(context: RankContext) -> None:
    job, inputs, heartbeat, stop = context.job, context.inputs, context.heartbeat, context.stop
    assert job.scoring is not None and job.scoring.serving is not None
    scoring, serving = job.scoring, job.scoring.serving
    devices = [
        torch.device("cuda", index) if job.gpu_uuids else torch.device("cpu") for index in range(serving.replicas)
    ]
    with heartbeat.disk_io():
        replicas = [
            (
                device,
                [
                    LoadedMember(
                        job, scoring, index, inputs / f"model-{index}", device, context.notes(not device.index)
                    )
                    for index in range(len(scoring.members))
                ],
            )
            for device in devices
        ]
    service = Service(scoring, job.recipe, replicas[0][1], Workers(replicas, job.recipe.compute.micro_batch_tokens))
    options: dict[str, Any] = {"access_log": False, "timeout_graceful_shutdown": SECONDS_TO_FINISH}
    server = uvicorn.Server(uvicorn.Config(make_app(service), serving.host, serving.port, **options))
    thread = threading.Thread(target=server.run, daemon=True)
    thread.start()
    is_announced = False
    while thread.is_alive():
        if server.started and not is_announced:
            is_announced = True
            emit(context.run.events, ServerReady())
        server.should_exit = stop.is_requested()
        heartbeat.work()
        time.sleep(0.1)
    if not is_announced and not stop.is_requested():
        raise NoResources(f"the server could not listen on port {serving.port}.", "Choose another with --port.")


def make_app(service: Service) -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.get("/health")(service.health)
    app.post("/v1/score")(service.score)
    app.post("/get_reward")(service.get_reward)

    @app.exception_handler(Refused)
    async def refuse(request: Request, refused: Refused) -> JSONResponse:
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(refused.status)
        return JSONResponse({"error": str(refused).encode(errors="replace").decode()}, refused.status, headers)

    return app
