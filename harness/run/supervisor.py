"""The detached process that manages a run from start to end: inputs, runtime, GPUs, launch and receipt."""

import shutil
import signal
import traceback
from contextlib import suppress
from functools import partial

from securesystemslib.signer import CryptoSigner

from core.base.errors import Interrupted, RunFailed, ScorewrightError, Stopped, explain, is_full_disk
from core.protocol.events import Ended, ErrorRecord, Listening, Status
from core.stored.run_folder import RunFolder
from harness.host.cache import Cache
from harness.host.folders import current_location, with_current_location
from harness.host.signals import Interruptions
from harness.host.source import stage_source
from harness.launch.launcher import Owner
from harness.launch.nodes import SILENCE_SECONDS, Ending, Peers
from harness.launch.request import Request
from harness.provenance.runs import describe_stop, register_run
from harness.receipts.signing import load_private_key, sign
from harness.report.reporter import EventReporter
from harness.report.text import render_text
from harness.run.journal import Journal
from harness.run.page import write_report
from harness.run.resume import remove_partial_checkpoints
from harness.run.stages import run_stages
from harness.run.summary import run_summary


def supervise(run: RunFolder) -> Ended:
    try:
        return _supervise(run)
    except OSError as error:  # before any stage, as on a disk that is already full
        if not is_full_disk(error):
            raise
        return Ended(status="refused", launched=False, error=ErrorRecord.of(explain(error)))
    finally:
        shutil.rmtree(run.work, ignore_errors=True)
        with suppress(OSError):
            run.work.parent.rmdir()


def _supervise(run: RunFolder) -> Ended:
    interruptions = Interruptions(run.stop_request, stop_signals=(signal.SIGHUP,))
    reporter = EventReporter(run.events)
    reporter.event(Listening())
    request = Request.read(run.request)
    peers, source = Peers(run.root, request.run_id, request.cluster), stage_source(run.work / "source")
    owner = Owner(run, source, peers, interruptions, reporter, keep_log=lambda: run.log)
    journal = Journal(request, run, source)
    if not request.resumes:
        journal.begin()
    error: ScorewrightError | None = None
    key = None
    try:
        with interruptions.raising():
            # Load the key up front, so that the run is still signed if the key file is removed meanwhile.
            key = load_private_key(request.sign_key) if request.sign_key and run.node == 0 else None
            with Cache(run.work, reporter) as cache:
                run_stages(request, journal, owner, cache)
    except KeyboardInterrupt:
        error = interruptions.as_error()
    except Exception as raised:
        error = explain(raised)
        if not isinstance(raised, ScorewrightError):
            error.hint = error.hint or f"The full log is {run.log}."
            with suppress(OSError):
                traceback.print_exc()

    # Delete the scratch folders first, to make room for the receipt on a full disk.
    for path in run.work.iterdir():
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
    if journal.has_launched and run.node == 0:
        remove_partial_checkpoints(run)
    if not request.replay:
        register_run(current_location(run))
    try:
        error = (
            _close(request, journal, owner, error, key)
            if run.node == 0
            else _report_to_first_node(journal, peers, error)
        )
    except (OSError, ScorewrightError) as raised:
        error = error or explain(raised)
        if not _record_failure(journal, error):
            error.problem += f"\nThe receipt could not be written: {raised}"
    if error:
        error.problem, error.hint = (with_current_location(text, run) for text in (error.problem, error.hint))
    if error and not isinstance(error, Stopped | Interrupted):
        reporter.log(f"error: {error.problem}\n{error.hint}")
    if journal.has_begun and run.node == 0 and not request.replay:
        _log_ending(run, error, reporter)
    status, record = _status(error, journal.has_launched), ErrorRecord.of(error) if error else None
    return Ended(status=status, launched=journal.has_launched, error=record)


def _record_failure(journal: Journal, error: ScorewrightError) -> bool:
    """Tries a receipt with no page or signature. One that said `finished` would keep `resume` from adding them."""
    try:
        if journal.has_begun:
            journal.end(_status(error, journal.has_launched), error.exit_code)
            journal.write()
    except (OSError, ScorewrightError):
        return False
    return True


def _log_ending(run: RunFolder, error: ScorewrightError | None, reporter: EventReporter) -> None:
    with suppress(OSError, ScorewrightError):  # the run's outcome does not depend on its log
        if isinstance(error, Stopped | Interrupted):
            reporter.log(describe_stop(run))
        elif error is None:
            reporter.log("\n" + render_text(run_summary(current_location(run))))


def _ending(journal: Journal, error: ScorewrightError | None) -> Ending:
    return Ending(record=journal.node, error=ErrorRecord.of(error) if error else None)


def _close(
    request: Request, journal: Journal, owner: Owner, error: ScorewrightError | None, key: CryptoSigner | None
) -> ScorewrightError | None:
    """On node 0, collects every node's record, then writes and signs the receipt."""
    peers, own = owner.peers, _ending(journal, error)
    if error:
        peers.end(own)
    for node in range(1, request.cluster.nodes):
        if ending := peers.await_ending(node, SILENCE_SECONDS):
            journal.attempt.nodes.append(ending.record)
    if journal.has_begun:
        journal.end(_status(error, journal.has_launched), error.exit_code if error else 0)
        if error is None:
            owner.reporter.stage("Hashing the outputs")
        is_kept = journal.has_launched or error is None or request.resumes
        journal.write(partial(write_report, reporter=owner.reporter) if is_kept and not request.replay else None)
        if key and is_kept:
            sign(owner.run, key)
    peers.end(own)
    return error


def _report_to_first_node(journal: Journal, peers: Peers, error: ScorewrightError | None) -> ScorewrightError | None:
    """Sends this node's result to node 0, and on success waits for node 0 to save the model."""
    peers.end(_ending(journal, error))
    if error:
        return error
    first = peers.await_ending(0, float("inf"))
    if first is None:
        return RunFailed(
            "node 0 went silent before it had saved the model.", "See that node's output.", cause="node_missing"
        )
    return first.as_error(0) if first.error else None


def _status(error: ScorewrightError | None, has_launched: bool) -> Status:
    if error is None:
        return "finished"
    if isinstance(error, Stopped | Interrupted):
        return "stopped" if isinstance(error, Stopped) else "interrupted"
    return "failed" if has_launched or isinstance(error, RunFailed) else "refused"
