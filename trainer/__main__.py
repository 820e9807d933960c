"""What a runtime starts: `python -m trainer STAGE RUN NODE INPUTS LOCK`. Only the harness calls it."""

import os
import sys
import time
import traceback
from pathlib import Path

from trainer.errors import explain
from trainer.job import Failure, Job
from trainer.lifetime import die_with_parent, end_with_supervisor
from trainer.run_folder import RunFolder
from trainer.versions import refuse_other_versions


def main(stage: str, root: str, node: str, inputs: str, lock: str) -> int:
    run = RunFolder(Path(root), int(node))
    run.failures.mkdir(exist_ok=True)
    try:
        return _run_stage(stage, run, Path(inputs), Path(lock))
    except Exception as error:
        failed_at = time.time()
        traceback.print_exc()
        rank = int(os.environ["RANK"]) if stage == "rank" else None
        explained = explain(error)
        Failure(
            time=failed_at, rank=rank, exit_code=explained.exit_code, problem=explained.problem, mend=explained.mend
        ).write(run.failures / f"{stage if rank is None else rank}.json")
        return explained.exit_code


def _run_stage(stage: str, run: RunFolder, inputs: Path, lock: Path) -> int:
    # Each stage imports the training stack itself, after the versions have been checked.
    job = Job.read(run.job)
    if stage == "rank":
        die_with_parent()
        from trainer.rank import run_rank

        run_rank(job, run, inputs)
        return 0
    end_with_supervisor(run.supervisor_lock)
    if not job.allow_unpinned:
        refuse_other_versions(lock)
    if stage == "prepare":
        from trainer.prepare import prepare

        prepare(job, run, inputs)
        return 0
    from trainer.launch import launch

    return launch(job, run, inputs, lock)


if __name__ == "__main__":
    exit_code = main(*sys.argv[1:])
    sys.stdout.flush()
    sys.stderr.flush()
    # A failed rank's communication threads can keep the interpreter from ever shutting down.
    os._exit(exit_code)
