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
from trainer.runtime.context import RankContext
from trainer.signals.scorers import Scorers, load_members
from trainer.signals.signal import Prepared, Signal
from trainer.stages.inference import SECONDS_BETWEEN_LINES, append_results, finished_rows, start_rank


def run_rank(context: RankContext[ScoreJob]) -> None:
    job, inputs = context.job, context.inputs
    rank, ranks, device = start_rank(context)
    # One member at a time, so that an ensemble needs the memory of one model. The harness combines their scores.
    for index in range(len(job.scoring.members)):
        first = rank + ranks * math.ceil(finished_rows(context.run.scores_of(index, rank)) / CHUNK_ROWS)
        if first > rank and first * CHUNK_ROWS >= job.rows:
            continue
        gc.collect()
        with context.heartbeat.disk_io():
            members = load_members(
                job, job.scoring, {index: inputs / f"model-{index}"}, device, context.notes(rank == 0)
            )
            signal = Scorers(members, device)
        if not _write_scores(context, signal, index, first, rank, ranks):
            context.run.stop_confirmation.touch()
            return
        del signal


def _write_scores(
    context: RankContext[ScoreJob], signal: Signal[Prepared], index: int, first: int, rank: int, ranks: int
) -> bool:
    """Scores this rank's chunks, from the one numbered `first`. Returns False if it was asked to stop."""
    job, data, (name,) = context.job, context.inputs / "data", signal.names
    chunks = islice(_chunks(data / ROWS_NAME), first, None, ranks)
    prepared, last_line = prefetch(partial(_prepare, signal, data / STORE_NAME), chunks), time.monotonic()
    for done, (_, rows) in zip(count(CHUNK_ROWS * (first + ranks), CHUNK_ROWS * ranks), prepared):
        if context.stop.is_requested():
            return False
        scores = signal.score(rows, context.heartbeat.work)
        append_results(context.run.scores_of(index, rank), [each[name] for each in scores])
        context.heartbeat.work()
        if rank == 0 and time.monotonic() - last_line > SECONDS_BETWEEN_LINES and done < job.rows:
            last_line = time.monotonic()
            emit(context.run.events, Activity(text=f"{job.scoring.members[index].name}: {done:,} of {job.rows:,} rows"))
    return True


def _chunks(path: Path) -> Iterator[list[bytes]]:
    with path.open("rb") as file:
        while lines := list(islice(file, CHUNK_ROWS)):
            yield lines


def _prepare(signal: Signal[Prepared], store: Path, lines: list[bytes]) -> list[Prepared]:
    return [signal.prepare(Sample.of_line(line), partial(load_image, store)) for line in lines]
