"""The one detached process that sees a run through: inputs, runtime, GPUs, launch, receipt."""

import shutil
import sys
import traceback
from contextlib import suppress
from pathlib import Path

from harness.attempt import Attempt
from harness.interruptions import Interruptions
from harness.nodes import SILENCE_SECONDS, Ending
from harness.receipts.facts import observations
from harness.receipts.record import Status, now
from harness.reporting import EventReporter
from harness.request import Request
from trainer.errors import Interrupted, RunFailed, ScorewrightError, explain
from trainer.results import EvaluationReport
from trainer.run_folder import RunFolder


def supervise(run: RunFolder) -> None:
    interruptions = Interruptions()
    reporter = EventReporter(run.events)
    attempt = Attempt(Request.read(run.request), run, reporter, interruptions)
    error: ScorewrightError | None = None
    try:
        with interruptions.raising():
            attempt.carry_out()
    except KeyboardInterrupt:
        error = Interrupted("the run was interrupted.")
    except Exception as raised:
        error = explain(raised)
        if not isinstance(raised, ScorewrightError):
            traceback.print_exc()
            error.mend = error.mend or f"The full log is {run.log}."

    # First, as it frees room for the receipt on a full disk.
    attempt.node.observed = observations(run)
    for path in run.work.iterdir():
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
    try:
        error = _close(attempt, error)
    except OSError as raised:
        error = error or explain(raised)
        error.problem += f"\nThe receipt could not be written: {raised.strerror}."
    if error:
        with suppress(OSError):
            print(f"error: {error.problem}\n{error.mend}", flush=True)
    reporter.event(
        "end",
        status=_status(error, attempt.has_launched),
        launched=attempt.has_launched,
        error=error and {"exit_code": error.exit_code, "problem": error.problem, "mend": error.mend},
    )
    shutil.rmtree(run.work, ignore_errors=True)
    with suppress(OSError):
        run.work.parent.rmdir()


def _close(attempt: Attempt, error: ScorewrightError | None) -> ScorewrightError | None:
    """Node 0 writes the one receipt. The others hand it their part, and take its word on the outcome."""
    peers, run = attempt.peers, attempt.run
    own = Ending(record=attempt.node, exit_code=error.exit_code if error else 0, problem=error.problem if error else "")
    if run.node != 0:
        peers.end(own)
        if error is None and ((first := peers.await_ending(0, float("inf"))) is None or first.exit_code):
            return RunFailed(
                f"node 0 ended: {first.problem if first else 'it went silent.'}", "See that node's output."
            )
        return error

    record = attempt.receipt.record
    leg = record.legs[-1]
    if error:
        peers.end(own)
    for node in range(1, attempt.request.cluster.nodes):
        if ending := peers.await_ending(node, SILENCE_SECONDS):
            leg.nodes.append(ending.record)
    leg.finished, leg.exit_code = now(), own.exit_code
    record.status = leg.status = _status(error, attempt.has_launched)
    if run.metrics.exists():
        record.steps_done = run.metrics.read_bytes().count(b"\n")
    if run.evaluation.exists():
        record.metrics = EvaluationReport.read(run.evaluation).model_dump(exclude={"history", "format_version"})
    if run.model.exists():
        attempt.reporter.stage("Hashing the outputs")
    attempt.write_records()
    peers.end(own)
    return error


def _status(error: ScorewrightError | None, has_launched: bool) -> Status:
    if error is None:
        return "finished"
    if isinstance(error, Interrupted):
        return "interrupted"
    return "failed" if has_launched or isinstance(error, RunFailed) else "refused"


if __name__ == "__main__":
    supervise(RunFolder(Path(sys.argv[1]), int(sys.argv[2])))
