"""The scratch folder and cache of a foreground command: `check`, `plan --rehearse` and the scorers."""

import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from core.protocol.events import Activity, Event, Note, follow_events
from core.protocol.job import Cluster
from core.stored.run_folder import RunFolder
from harness.host.cache import Cache
from harness.host.paths import Stack, cache_folder
from harness.host.signals import Interruptions
from harness.host.source import stage_source
from harness.launch.detached import locked_log
from harness.launch.launcher import Launcher, Owner
from harness.launch.nodes import Peers
from harness.launch.placement import Placement
from harness.report.reporter import TerminalReporter
from harness.runtimes.base import GpuHost

POLL_SECONDS = 0.1


@dataclass
class Session:
    run: RunFolder
    cache: Cache
    reporter: TerminalReporter
    interruptions: Interruptions
    on_event: Callable[[Event], None] = lambda event: None

    def launcher(self, placement: Placement, stack: Stack, gpus: GpuHost | None) -> Launcher:
        source, peers = stage_source(self.run.work / "source"), Peers(self.run.root, None, Cluster())
        owner = Owner(self.run, source, peers, self.interruptions, self.reporter, self._keep_log)
        return Launcher(owner, placement, stack, gpus)

    def follow(self, has_ended: threading.Event) -> None:
        for event in follow_events(self.run.events, 0, has_ended, POLL_SECONDS):
            if isinstance(event, Activity | Note):
                self.reporter.note(event.text)
            self.on_event(event)

    def _keep_log(self) -> Path | None:
        """Copies the log out of the scratch folder, which is about to be deleted."""
        try:
            return Path(shutil.copy(self.run.log, cache_folder() / "last-failure.log"))
        except OSError:
            return None


@contextmanager
def open_session() -> Iterator[Session]:
    """Opens a session. If this process is killed, its trainer stops, and cache pruning deletes the scratch folder."""
    reporter = TerminalReporter()
    with tempfile.TemporaryDirectory(prefix="scorewright-") as fallback, Cache(Path(fallback), reporter) as cache:
        run = RunFolder(cache.new_folder())
        run.work.mkdir(parents=True)
        run.events.touch()
        cache.enter_context(locked_log(run))
        session, has_ended = Session(run, cache, reporter, Interruptions(run.stop_request)), threading.Event()
        follower = threading.Thread(target=session.follow, args=(has_ended,), daemon=True)
        follower.start()
        try:
            with session.interruptions.raising():
                yield session
        finally:
            has_ended.set()
            follower.join()
            cache.close()  # before the handlers go, so that a signal cannot cut the clean-up short
            session.interruptions.restore_handlers()
