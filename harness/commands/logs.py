"""`scorewright logs`: reads the log of a run or a sweep, while it is being written."""

import re
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from core.base.errors import BadInput
from core.protocol.events import LineReader
from core.protocol.run_folder import RunFolder
from harness.host.folder_handle import via_descriptor
from harness.provenance.run_index import find_run
from harness.provenance.run_state import live_status
from harness.receipts.sweep import SweepFolder, sweep_at

POLL_SECONDS = 0.2
DEEPSPEED_INFO = re.compile(rb"\[[\d :,-]+\] \[INFO\] \[")


class _WithoutDeepSpeedInfo:
    """Rejects the 200 lines in which DeepSpeed prints its settings at each launch. Some records hold indented JSON."""

    def __init__(self) -> None:
        self._is_in_record = False

    def __call__(self, line: bytes) -> bool:
        self._is_in_record = bool(DEEPSPEED_INFO.match(line)) or (
            self._is_in_record and line.startswith((b"    ", b"}"))
        )
        return not self._is_in_record


def log_lines(folder: Path, follow: bool, last: int | None, shows_all: bool) -> Iterator[str]:
    """Yields the log's lines, or the `last` of those so far. With `follow`, it goes on until the run has ended."""
    log, is_live = _log_of(folder)
    if not log.is_file():
        raise BadInput(f"{folder} has no {log.name}.")
    with log.open("rb") as file:
        reader, goes_on, is_wanted = LineReader(file), True, _WithoutDeepSpeedInfo()
        while goes_on:
            goes_on = follow and bool(is_live())  # asked first, so that the last lines are read after the end
            lines = reader.new_lines()
            if not goes_on and reader.partial_line:
                lines.append(reader.partial_line)
            lines = lines if shows_all else list(filter(is_wanted, lines))
            for line in lines if last is None else lines[max(0, len(lines) - last) :]:
                # A library's progress bar redraws itself after a carriage return.
                yield line.rstrip(b"\r").rpartition(b"\r")[2].decode(errors="replace")
            last = None
            time.sleep(POLL_SECONDS if goes_on else 0)


def _log_of(folder: Path) -> tuple[Path, Callable[[], object]]:
    if sweep_at(folder):
        sweep = SweepFolder(via_descriptor(RunFolder(folder)).root)
        return sweep.log, lambda: sweep.is_live
    run = via_descriptor(find_run(folder))
    return run.log, partial(live_status, run)
