"""`scorewright stop`: stops a live run or sweep."""

import time
from contextlib import suppress

from core.protocol.run_folder import RunFolder
from harness.console.reporter import Reporter
from harness.provenance.run_state import live_status, work_folders
from harness.receipts.sweep import SweepFolder


def stop_run(run: RunFolder, reporter: Reporter) -> bool:
    """Asks every node to save and stop, and waits until they have. Returns whether the run was alive."""
    was_alive = live_status(run) is not None
    if was_alive:
        reporter.stage("Waiting for the run to stop")
    while live_status(run):
        for work in work_folders(run):
            with suppress(FileNotFoundError):  # the run has just ended
                if not (work / run.stop_request.name).exists():
                    (work / run.stop_request.name).touch()
        time.sleep(0.2)
    return was_alive


def stop_sweep(sweep: SweepFolder, reporter: Reporter) -> bool:
    """Stops the sweep's live runs, and starts no other. Returns whether anything was alive."""
    if was_alive := sweep.is_live:
        reporter.stage("Waiting for the sweep to stop")
    while sweep.is_live:
        with suppress(FileNotFoundError):  # it has just ended
            sweep.stop_request.touch()
        time.sleep(0.2)
    # Runs outlive a sweep's supervisor that was killed, and can be resumed one by one.
    return any([was_alive, *(stop_run(run, reporter) for run in sweep.runs())])
