"""The entry point that the harness starts in a runtime: `python -m trainer STAGE RUN NODE ATTEMPT INPUTS LOCK`."""

import gc
import os
import sys
import traceback
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from core.base.package_versions import refuse_other_versions
from core.protocol.findings import InstalledSoftware
from core.protocol.job import Job
from core.recipe.schema import REINFORCED
from core.stored.run_folder import RunFolder
from trainer.runtime.context import RankContext
from trainer.runtime.heartbeat import Heartbeat
from trainer.runtime.process import StopRequest, die_with_parent, follow_supervisor, on_stop_signal, record_failure


def main(stage: str, arguments: list[str]) -> int:
    root, node, attempt, inputs, lock = arguments
    rank = int(os.environ["RANK"]) if stage == "rank" else None
    # Paths are relative to the working directory, so they survive a rename of the run folder. Ranks inherit it.
    if rank is None:
        os.chdir(root)
    run = RunFolder(Path(), int(node), int(attempt))
    try:
        job = Job.read(run.job)
        if rank is not None:
            return _run_rank(job, run, Path(inputs), rank)
        if not job.allow_unpinned:
            refuse_other_versions(Path(lock))
        if stage == "probe":
            InstalledSoftware.of_this_python(Path(lock)).write(run.environment)
            return 0
        if stage == "inspect":
            return _inspect(job, run)
        if stage == "rehearse":
            return _rehearse(job, run)
        if stage == "convert":
            return _convert(job, run, Path(inputs))
        return _prepare(job, run, Path(inputs)) if stage == "prepare" else _launch(job, run, arguments)
    except Exception as error:
        with suppress(OSError):
            traceback.print_exc()
        return record_failure(error, rank, run.failures / f"{stage if rank is None else rank}.json")


# Each stage imports torch only after the packages' versions are checked and the signal handlers are in place.


def _prepare(job: Job, run: RunFolder, inputs: Path) -> int:
    follow_supervisor(run, when_gone=lambda: os._exit(1))
    # Torch is two thirds of this stage's start-up. RL compares pixels, and transformers 5 has processors that need it.
    if job.builds_model or job.kind in REINFORCED or not version("transformers").startswith("4."):
        from trainer.runtime.deepspeed_import import disable_deepspeed_ops

        disable_deepspeed_ops("cpu")
    else:
        os.environ.update(USE_TORCH="0", TRANSFORMERS_NO_ADVISORY_WARNINGS="1")
    from trainer.stages.prepare import prepare

    with job.guard(inputs, "data", "model", *job.scorer_folders):
        prepare(job, run, inputs)
    return 0


def _inspect(job: Job, run: RunFolder) -> int:
    follow_supervisor(run, when_gone=lambda: os._exit(1))
    from trainer.stages.inspect import inspect_model

    inspect_model(job, run)
    return 0


def _rehearse(job: Job, run: RunFolder) -> int:
    follow_supervisor(run, when_gone=lambda: os._exit(1))
    from trainer.stages.rehearse import rehearse

    rehearse(job, run)
    return 0


def _convert(job: Job, run: RunFolder, inputs: Path) -> int:
    follow_supervisor(run, when_gone=lambda: os._exit(1))
    from trainer.stages.convert import convert_checkpoint

    convert_checkpoint(job, run, inputs)
    return 0


def _launch(job: Job, run: RunFolder, arguments: list[str]) -> int:
    on_stop_signal(run.stop_request.touch)
    follow_supervisor(run, when_gone=run.stop_request.touch)
    from trainer.runtime.launcher import launch

    return launch(job, run, arguments)


def _run_rank(job: Job, run: RunFolder, inputs: Path, rank: int) -> int:
    die_with_parent()
    stop = StopRequest(run)
    heartbeat = Heartbeat()
    heartbeat.start(run.beat_of(rank))
    with heartbeat.disk_io():
        if job.scoring or job.generating:
            from trainer.stages.score import run_rank
        else:
            from trainer.stages.train import run_rank

    gc.freeze()  # DeepSpeed collects garbage several times as it starts, and would walk every imported module
    run_rank(RankContext(job, run, inputs, heartbeat, stop))
    return 0


if __name__ == "__main__":
    # Block these imports: the trainer uses neither, and transformers would spend a second loading them.
    sys.modules.update(dict.fromkeys(("sklearn", "scipy")))  # type: ignore[arg-type]
    gc.set_threshold(100_000)  # with the default of 700, garbage collection is a fifth of the import time
    exit_code = main(sys.argv[1], sys.argv[2:])
    sys.stdout.flush()
    sys.stderr.flush()
    # A failed rank's communication threads can keep the interpreter from ever shutting down.
    os._exit(exit_code)
