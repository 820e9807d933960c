"""One rank of a job that scores. The ranks take chunks of the staged rows in turn."""

import gc
import math
import time
from collections.abc import Collection, Iterator
from functools import partial
from itertools import count, islice
from pathlib import Path

from core.protocol.events import Activity, emit
from core.protocol.job import ScoreJob, by_model
from core.protocol.scores import CHUNK_ROWS, ROWS_NAME
from core.rows.images import STORE_NAME, load_image
from core.rows.sample import Sample
from trainer.batching.batches import prefetch
from trainer.runtime.context import RankContext
from trainer.signals.members import load_model
from trainer.signals.scorers import Scorers
from trainer.signals.signal import Prepared, Signal
from trainer.stages.inference import (
    SECONDS_BETWEEN_LINES,
    append_results,
    finished_rows,
    on_any_rank,
    sharding_ranks,
    start_rank,
)


def run_rank(context: RankContext[ScoreJob]) -> None:
    job, inputs = context.job, context.inputs
    rank, ranks, device = start_rank(context)
    peers = sharding_ranks(context)
    # One model at a time, so that an ensemble needs the memory of one. The harness combines their scores.
    for members in by_model(job.scoring.by_folder):
        first = rank + ranks * math.ceil(_finished_rows(context, members, rank) / CHUNK_ROWS)
        if not on_any_rank(peers, first == rank or first * CHUNK_ROWS < job.rows):
            continue
        gc.collect()
        with context.heartbeat.disk_io():
            model = load_model(job, job.scoring, members, inputs, device, context.notes(rank == 0), peers)
        if on_any_rank(peers, not _write_scores(context, Scorers([model], device), first, rank, ranks)):
            context.run.stop_confirmation.touch()
            return
        model.network.holder.free()
        del model


def _file_of(context: RankContext[ScoreJob], name: str, rank: int) -> Path:
    return context.run.scores_of(list(context.job.scoring.by_folder).index(name), rank)


def _finished_rows(context: RankContext[ScoreJob], names: Collection[str], rank: int) -> int:
    """An interrupted job may have kept more rows of one label than of another. Those are dropped."""
    counts = {path: finished_rows(path) for path in (_file_of(context, name, rank) for name in names)}
    fewest = min(counts.values())
    for path in (path for path, rows in counts.items() if rows > fewest):
        with path.open("r+b") as file:
            file.truncate(sum(map(len, islice(file, fewest))))
    return fewest


def _write_scores(context: RankContext[ScoreJob], signal: Signal[Prepared], first: int, rank: int, ranks: int) -> bool:
    """Scores this rank's chunks, from the one numbered `first`. Returns False if it was asked to stop."""
    job, data = context.job, context.inputs / "data"
    chunks = islice(_chunks(data / ROWS_NAME), first, None, ranks)
    prepared, last_line = prefetch(partial(_prepare, signal, data / STORE_NAME), chunks), time.monotonic()
    for done, (_, rows) in zip(count(CHUNK_ROWS * (first + ranks), CHUNK_ROWS * ranks), prepared):
        if context.stop.is_requested():
            return False
        scores = signal.score(rows, context.heartbeat.work)
        for name in signal.names:
            append_results(_file_of(context, name, rank), [each[name] for each in scores])
        context.heartbeat.work()
        if rank == 0 and time.monotonic() - last_line > SECONDS_BETWEEN_LINES and done < job.rows:
            last_line = time.monotonic()
            shown = job.scoring.by_folder[signal.names[0]].name
            emit(context.run.events, Activity(text=f"{shown}: {done:,} of {job.rows:,} rows"))
    return True


def _chunks(path: Path) -> Iterator[list[bytes]]:
    with path.open("rb") as file:
        while lines := list(islice(file, CHUNK_ROWS)):
            yield lines


def _prepare(signal: Signal[Prepared], store: Path, lines: list[bytes]) -> list[Prepared]:
    return [signal.prepare(Sample.of_line(line), partial(load_image, store)) for line in lines]
