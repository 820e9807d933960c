"""A runtime for a command that stays in the terminal: `check` with a model, and those that score."""

import fcntl
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from core.base.errors import RunFailed, ScorewrightError
from core.protocol.job import Cluster
from core.protocol.run_folder import RunFolder
from harness.console.reporter import EventReporter
from harness.console.terminal import echo
from harness.host.cache import Cache
from harness.host.paths import cache_folder
from harness.host.signals import Interruptions
from harness.host.source import stage_source
from harness.launch.launcher import Launcher
from harness.launch.nodes import Peers
from harness.launch.options import DeviceOptions
from harness.receipts.run_files import follow_events
from harness.runtimes.registry import open_runtime


class TerminalReporter(EventReporter):
    def log(self, text: str) -> None:
        echo(text, stderr=True)

    def event(self, name: str, **content: Any) -> None:
        """Nobody follows this process's events: the user is here."""


@dataclass
class Session:
    run: RunFolder
    cache: Cache
    reporter: TerminalReporter
    interruptions: Interruptions
    options: DeviceOptions
    on_event: dict[str, Callable[[], None]] = field(default_factory=dict)

    def launcher(self, needs_gpus: bool = False) -> Launcher:
        source, options = stage_source(self.run.work / "source"), self.options
        runtime, _ = open_runtime(options.runtime, source, options.allow_unpinned, self.reporter, needs_gpus)
        return Launcher(runtime, Peers(self.run.root, None, Cluster()), self.interruptions, self.reporter)

    def follow(self, has_ended: threading.Event) -> None:
        for event in follow_events(self.run, 0, has_ended, seconds_between_looks=0.1):
            if "text" in event:
                self.reporter.note(event["text"])
            self.on_event.get(event["event"], lambda: None)()


@contextmanager
def open_session(options: DeviceOptions) -> Iterator[Session]:
    """Its folder is in the cache, which clears it even if this process is killed. So is the trainer stopped."""
    reporter = TerminalReporter(Path())
    with tempfile.TemporaryDirectory(prefix="scorewright-") as fallback, Cache(Path(fallback), reporter) as cache:
        run = RunFolder(cache.new_folder())
        run.work.mkdir(parents=True)
        run.events.touch()
        fcntl.flock(cache.enter_context(run.supervisor_lock.open("ab")), fcntl.LOCK_EX)
        session, has_ended = Session(run, cache, reporter, Interruptions(run.stop_request), options), threading.Event()
        follower = threading.Thread(target=session.follow, args=(has_ended,), daemon=True)
        follower.start()
        try:
            with session.interruptions.raising():
                yield session
        except ScorewrightError as error:
            if str(run.log) in error.hint:
                error.hint = error.hint.replace(str(run.log), _keep_log(run)) if isinstance(error, RunFailed) else ""
            raise
        finally:
            has_ended.set()
            follower.join()


def _keep_log(run: RunFolder) -> str:
    try:
        return str(shutil.copy(run.log, cache_folder() / "last-failure.log"))
    except OSError:
        return "lost, as the cache folder cannot be written"
