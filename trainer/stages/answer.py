"""One rank of a job that keeps its scorers loaded, and scores whatever rows the host sends until it has no more."""

import time
from functools import partial

from core.protocol.calls import CALL, END, POLL_SECONDS, REPLY, Call, Reply, call_of, publish
from core.protocol.job import AnswerJob, by_model
from core.rows.images import STORE_NAME, load_image
from core.rows.sample import Sample
from trainer.runtime.context import RankContext
from trainer.signals.members import load_model
from trainer.signals.scorers import Scorers
from trainer.stages.inference import on_any_rank, sharding_ranks, start_rank


def run_rank(context: RankContext[AnswerJob]) -> None:
    job, run, heartbeat = context.job, context.run, context.heartbeat
    rank, ranks, device = start_rank(context)
    peers, signals = sharding_ranks(context), dict[str, Scorers]()
    with heartbeat.disk_io():
        for members in by_model(job.scoring.by_folder):
            model = load_model(job, job.scoring, members, context.inputs, device, context.notes(rank == 0), peers)
            signals |= dict.fromkeys(members, Scorers([model], device))
    load = partial(load_image, context.inputs / "data" / STORE_NAME)
    number = rank
    while not on_any_rank(peers, (run.calls / END).exists() or context.stop.is_requested()):
        if not (path := call_of(run.calls, number).with_suffix(CALL)).exists():
            heartbeat.work()
            time.sleep(POLL_SECONDS)
            continue
        number += ranks
        call = Call.model_validate_json(path.read_bytes())
        signal = signals[call.member]
        rows = [signal.prepare(Sample.of_line(row.line.encode()), load) for row in call.rows]
        publish(path.with_suffix(REPLY), Reply(rows=[each[call.member] for each in signal.score(rows, heartbeat.work)]))
    if context.stop.is_requested():
        run.stop_confirmation.touch()
