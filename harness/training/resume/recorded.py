"""`resume --source`: hands a run or a sweep over to the release that last trained it."""

import os
from typing import NoReturn

from core.base.errors import BadInput
from core.protocol.run_folder import RunFolder
from harness.console.reporter import Reporter
from harness.receipts.statement import Receipt
from harness.receipts.sweep import SweepFolder
from harness.training.releases import NO_SANDBOX, find_sources, install_release


def resume_with_source(choice: str, target: RunFolder | SweepFolder, words: list[str], reporter: Reporter) -> NoReturn:
    """Replaces this process with that release's `resume`, so its output, signals and exit code are the command's."""
    run = _latest_run(target) if isinstance(target, SweepFolder) else target
    attempts = Receipt.read(run.receipt).record.attempts
    last = next((attempt for attempt in reversed(attempts) if attempt.has_trained), attempts[-1])
    reporter.note(NO_SANDBOX)
    release = install_release(find_sources(choice, run, [last])[last.source.sha256], last, reporter)
    command = release.command("resume", str(target.root), *words)
    os.execve(command[0], command, release.environment())


def _latest_run(sweep: SweepFolder) -> RunFolder:
    begun = [run for run in sweep.runs() if run.receipt.exists()]
    if not begun:
        raise BadInput(f"no run of {sweep.root} has begun, so it has no source of its own.", "Leave --source out.")
    return max(begun, key=lambda run: Receipt.read(run.receipt).record.attempts[-1].started)
