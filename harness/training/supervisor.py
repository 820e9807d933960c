"""The one detached process that sees a run through: inputs, runtime, GPUs, launch, receipt."""

import shutil
import signal
import traceback
from contextlib import suppress
from functools import partial

from securesystemslib.signer import CryptoSigner

from core.base.errors import Interrupted, RunFailed, ScorewrightError, Stopped, error_with_code, explain
from core.protocol.run_folder import RunFolder
from harness.console.reporter import EventReporter
from harness.host.folder_handle import present_place, with_present_name
from harness.host.signals import Interruptions
from harness.launch.nodes import SILENCE_SECONDS, Ending
from harness.launch.request import Request
from harness.provenance.run_state import remember
from harness.receipts.record import Status
from harness.receipts.signing import load_private_key, sign
from harness.training.report import write_report
from harness.training.resume.rewind import remove_partial_checkpoints
from harness.training.stages import Stages


def supervise(run: RunFolder) -> None:
    interruptions = Interruptions(run.stop_request, also_gently=(signal.SIGHUP,))
    reporter = EventReporter(run.events)
    reporter.event("listening")
    stages = Stages(Request.read(run.request), run, reporter, interruptions)
    error: ScorewrightError | None = None
    key = None
    try:
        with interruptions.raising():
            # Read now, so that a key that is put away during the run still signs it.
            key = load_private_key(stages.request.sign_key) if stages.request.sign_key and run.node == 0 else None
            stages.carry_out()
    except KeyboardInterrupt:
        error = interruptions.as_error()
    except Exception as raised:
        error = explain(raised)
        if not isinstance(raised, ScorewrightError):
            error.hint = error.hint or f"The full log is {run.log}."
            with suppress(OSError):
                traceback.print_exc()

    # First, as it makes room for the receipt on a full disk.
    for path in run.work.iterdir():
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
    if stages.has_launched and run.node == 0:
        remove_partial_checkpoints(run)
    if not stages.request.replay:
        remember(present_place(run))
    try:
        error = _close(stages, error, key) if run.node == 0 else _report_to_first_node(stages, error)
    except (OSError, ScorewrightError) as raised:
        error = error or explain(raised)
        error.problem += f"\nThe receipt could not be written: {raised}"
    if error:
        error.problem, error.hint = (with_present_name(text, run) for text in (error.problem, error.hint))
        reporter.log(f"error: {error.problem}\n{error.hint}")
    reporter.event(
        "end",
        status=_status(error, stages.has_launched),
        launched=stages.has_launched,
        error=error and {"exit_code": error.exit_code, "problem": error.problem, "hint": error.hint},
    )
    shutil.rmtree(run.work, ignore_errors=True)
    with suppress(OSError):
        run.work.parent.rmdir()


def _ending(stages: Stages, error: ScorewrightError | None) -> Ending:
    exit_code, problem = (error.exit_code, error.problem) if error else (0, "")
    return Ending(record=stages.journal.node, exit_code=exit_code, problem=problem)


def _close(stages: Stages, error: ScorewrightError | None, key: CryptoSigner | None) -> ScorewrightError | None:
    """Node 0 writes the one receipt, with every node's part in it."""
    journal, peers, own = stages.journal, stages.peers, _ending(stages, error)
    if error:
        peers.end(own)
    for node in range(1, stages.request.cluster.nodes):
        if ending := peers.await_ending(node, SILENCE_SECONDS):
            journal.attempt.nodes.append(ending.record)
    if journal.has_begun:
        journal.end(_status(error, stages.has_launched), own.exit_code)
        if error is None:
            stages.reporter.stage("Hashing the outputs")
        is_kept = stages.has_launched or error is None or stages.request.resumes
        journal.write(
            partial(write_report, reporter=stages.reporter) if is_kept and not stages.request.replay else None
        )
        if key and is_kept:
            sign(stages.run, key)
    peers.end(own)
    return error


def _report_to_first_node(stages: Stages, error: ScorewrightError | None) -> ScorewrightError | None:
    """The run has finished only once node 0 has saved the model."""
    stages.peers.end(_ending(stages, error))
    if error:
        return error
    first = stages.peers.await_ending(0, float("inf"))
    if first is None:
        return RunFailed("node 0 went silent before it had saved the model.", "See that node's output.")
    return error_with_code(first.exit_code, f"node 0 ended: {first.problem}", "") if first.exit_code else None


def _status(error: ScorewrightError | None, has_launched: bool) -> Status:
    if error is None:
        return "finished"
    if isinstance(error, Stopped | Interrupted):
        return "stopped" if isinstance(error, Stopped) else "interrupted"
    return "failed" if has_launched or isinstance(error, RunFailed) else "refused"
