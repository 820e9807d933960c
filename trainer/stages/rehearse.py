"""Simulates one update on each requested rank, and reports its memory and communication."""

from core.protocol.events import Activity, emit
from core.protocol.job import RehearseJob
from core.protocol.rehearsal import Usage
from core.stored.run_folder import RunFolder
from trainer.rehearsal.step import rehearse_rank
from trainer.runtime.deepspeed_import import disable_deepspeed_ops


def rehearse(job: RehearseJob, run: RunFolder) -> None:
    disable_deepspeed_ops("cpu")
    usages = []
    for rank in job.rehearsal.passes:
        emit(run.events, Activity(text=f"Rehearsing rank {rank} of {job.rehearsal.ranks}"))
        usages.append(rehearse_rank(job, rank))
    Usage(ranks=usages).write(run.usage)
