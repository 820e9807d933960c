"""`resume --source`: hands the run over to the release that last trained it."""

import os
from typing import NoReturn

from core.protocol.run_folder import RunFolder
from harness.console.reporter import Reporter
from harness.receipts.statement import Receipt
from harness.training.releases import NO_SANDBOX, find_sources, install_release


def resume_with_source(choice: str, run: RunFolder, receipt: Receipt, words: list[str], reporter: Reporter) -> NoReturn:
    """Replaces this process with that release's `resume`, so its output, signals and exit code are the command's."""
    attempts = receipt.record.attempts
    last = next((attempt for attempt in reversed(attempts) if attempt.has_trained), attempts[-1])
    reporter.note(NO_SANDBOX)
    release = install_release(find_sources(choice, run, [last])[last.source.sha256], last, reporter)
    command = release.command("resume", str(run.root), *words)
    os.execve(command[0], command, release.environment())
