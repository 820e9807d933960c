"""One rank of a scoring job. The ranks share out the staged rows, and never need each other."""

import gc
import os
import time
from collections.abc import Iterator
from functools import partial
from itertools import count, islice
from pathlib import Path

import torch

from core.data.images import STORE_NAME, load_image
from core.data.rows import Sample
from core.protocol.job import Job, append_line
from core.protocol.run_folder import RunFolder
from core.protocol.scores import CHUNK_ROWS, ROWS_NAME
from trainer.loader.batches import prefetch
from trainer.runtime.deepspeed_import import tame_deepspeed
from trainer.runtime.determinism import configure_torch
from trainer.runtime.heartbeat import Heartbeat
from trainer.runtime.lifetime import StopRequest
from trainer.runtime.ranks import claim_gpu
from trainer.scoring.scorer import LoadedMember, Tokenised

SECONDS_BETWEEN_LINES = 10


def run_rank(job: Job, run: RunFolder, inputs: Path, heartbeat: Heartbeat, stop: StopRequest) -> None:
    assert job.scoring is not None
    tame_deepspeed("cuda" if job.gpu_uuids else "cpu")
    configure_torch(job.recipe.compute)
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    device = claim_gpu(job.gpu_uuids, rank) if job.gpu_uuids else torch.device("cpu")
    if job.scoring.serving:
        from trainer.scoring.server import serve

        return serve(job, run, inputs, heartbeat, stop)
    # One member at a time, so that an ensemble needs the memory of one model.
    for index, described in enumerate(job.scoring.members):
        gc.collect()
        with heartbeat.on_disk():
            member = LoadedMember(job, index, inputs, device)
        chunks = islice(_chunks(inputs / "data" / ROWS_NAME), rank, None, ranks)
        tokenised = prefetch(partial(_tokenise, member, inputs / "data" / STORE_NAME), chunks)
        last_line = time.monotonic()
        with run.scores_of(index, rank).open("w", encoding="utf-8") as file:
            for done, (_, rows) in zip(count(CHUNK_ROWS * ranks, CHUNK_ROWS * ranks), tokenised):
                if stop.is_made():
                    return run.stop_confirmation.touch()
                file.writelines(scored.model_dump_json() + "\n" for scored in member.score(rows, heartbeat.work))
                heartbeat.work()
                if rank == 0 and time.monotonic() - last_line > SECONDS_BETWEEN_LINES and done < job.scoring.rows:
                    last_line = time.monotonic()
                    text = f"{described.name}: {done:,} of {job.scoring.rows:,} rows"
                    append_line(run.events, {"event": "stage", "text": text})
        del member, tokenised
    return None


def _chunks(path: Path) -> Iterator[list[bytes]]:
    with path.open("rb") as file:
        while lines := list(islice(file, CHUNK_ROWS)):
            yield lines


def _tokenise(member: LoadedMember, store: Path, lines: list[bytes]) -> list[Tokenised]:
    return [member.tokenise(Sample.model_validate_json(line), partial(load_image, store)) for line in lines]
