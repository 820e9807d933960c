"""One rank of a job that scores. The ranks take chunks of the staged rows in turn."""

import gc
import math
import time
from collections.abc import Iterator
from functools import partial
from itertools import count, islice
from pathlib import Path

from core.protocol.events import Activity, emit
from core.protocol.job import ScoreJob
from core.protocol.scores import CHUNK_ROWS, ROWS_NAME
from core.rows.images import STORE_NAME, load_image
from core.rows.sample import Sample
from trainer.batching.batches import prefetch
from trainer.models.row_scorer import RowScorer, Tokenized
from trainer.runtime.context import RankContext
from trainer.stages.inference import SECONDS_BETWEEN_LINES, append_results, finished_rows, start_rank


def run_rank(context: RankContext[ScoreJob]) -> None:
    job, run, inputs, heartbeat = context.job, context.run, context.inputs, context.heartbeat
    rank, ranks, device = start_rank(context)
    # One member at a time, so that an ensemble needs the memory of one model.
    for index, described in enumerate(job.scoring.members):
        results = run.scores_of(index, rank)
        first = rank + ranks * math.ceil(finished_rows(results) / CHUNK_ROWS)
        if first > rank and first * CHUNK_ROWS >= job.rows:
            continue
        gc.collect()
        with heartbeat.disk_io():
            member = RowScorer(job, job.scoring, index, inputs / f"model-{index}", device, context.notes(rank == 0))
        chunks = islice(_chunks(inputs / "data" / ROWS_NAME), first, None, ranks)
        tokenized = prefetch(partial(_tokenize, member, inputs / "data" / STORE_NAME), chunks)
        last_line = time.monotonic()
        for done, (_, rows) in zip(count(CHUNK_ROWS * (first + ranks), CHUNK_ROWS * ranks), tokenized):
            if context.stop.is_requested():
                return run.stop_confirmation.touch()
            append_results(results, member.score(rows, heartbeat.work))
            heartbeat.work()
            if rank == 0 and time.monotonic() - last_line > SECONDS_BETWEEN_LINES and done < job.rows:
                last_line = time.monotonic()
                text = f"{described.name}: {done:,} of {job.rows:,} rows"
                emit(run.events, Activity(text=text))
        del member, tokenized
    return None


def _chunks(path: Path) -> Iterator[list[bytes]]:
    with path.open("rb") as file:
        while lines := list(islice(file, CHUNK_ROWS)):
            yield lines


def _tokenize(member: RowScorer, store: Path, lines: list[bytes]) -> list[Tokenized]:
    return [member.tokenize(Sample.of_line(line), partial(load_image, store)) for line in lines]
