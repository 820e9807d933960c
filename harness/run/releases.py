"""`--source`: finds the release that made a run, and runs its commands in an environment from its own locks."""

import os
import re
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from core.base.errors import BadInput
from core.stored.run_folder import RunFolder
from harness.host.paths import cache_folder
from harness.host.source import (
    Source,
    files_under,
    read_archive,
    read_checkout,
    read_source,
    source_digest,
    source_files,
)
from harness.receipts.record import Attempt
from harness.report.reporter import Reporter
from harness.runtimes.venv import HOST_LOCK, OUR_PYTHON, ensure_python, interpreter_of

RECORDED = "recorded"
NO_SANDBOX = (
    "warning: --source runs the code that made this run, as your user and with no sandbox. Its digest shows only that "
    "the receipt names it. Use it only for runs from people whom you trust."
)


class SourceIsMissing(BadInput):
    pass


@dataclass(frozen=True)
class Release:
    folder: Path
    python: Path

    def command(self, *arguments: str) -> list[str]:
        return [str(self.python), "-P", "-m", "harness", *arguments]

    def environment(self) -> dict[str, str]:
        return {**os.environ, "PYTHONPATH": str(self.folder)}


def keeps_source(home: RunFolder, digest: str) -> bool:
    return bool(re.fullmatch("[0-9a-f]{64}", digest)) and home.source_archive(digest).exists()


def find_sources(
    choice: str, home: RunFolder, attempts: Iterable[Attempt], skipped: Iterable[Attempt] = ()
) -> dict[str, Source]:
    """Returns the source of each attempt by its digest. It runs and writes nothing.

    `choice` is `recorded` or a checkout. In a run that several releases trained, the others come from the run folder.
    The checkout may also be that of a `skipped` attempt, which a partial replay does not reach.
    """
    wanted = {attempt.source.sha256: attempt.source for attempt in attempts}
    accepted = dict.fromkeys([*wanted, *(attempt.source.sha256 for attempt in skipped)])
    found = {} if choice == RECORDED else _from_checkout(Path(choice).expanduser(), list(accepted))
    for digest in wanted.keys() - found.keys():
        if keeps_source(home, digest):
            found[digest] = read_archive(home.source_archive(digest), digest)
        elif source_digest(installed := read_source(source_files())) == digest:
            found[digest] = installed
        else:
            commit = wanted[digest].git_commit
            dirty = ", with the changes that it had" if wanted[digest].git_dirty else ""
            checkout = f"git commit {commit}{dirty}" if commit else f"version {wanted[digest].version}"
            raise SourceIsMissing(
                f"the run's source is not here: there is no source/{digest}.zip.",
                f"Give --source DIR, a checkout of {checkout}.",
                cause="missing_source",
            )
    return found


def _from_checkout(folder: Path, wanted: list[str]) -> dict[str, Source]:
    if not (folder / "harness").is_dir():
        raise BadInput(
            f"--source: {folder} is not a checkout of Scorewright.",
            f"Give a checkout's folder, or `--source {RECORDED}` for the archive in the run's source/.",
            cause="not_a_checkout",
        )
    for source in read_checkout(folder):
        if (digest := source_digest(source)) in wanted:
            return {digest: source}
    raise BadInput(
        f"--source: {folder} is not the source that made the run, whose digest is {' or '.join(wanted)}.",
        "Check out the git commit that the receipt names, with no changes and no added files.",
        cause="other_source",
    )


def install_release(source: Source, attempt: Attempt, reporter: Reporter) -> Release:
    """Writes the source into the cache, and finds or builds an environment with its host packages."""
    folder = cache_folder() / "releases" / attempt.source.sha256
    if os.pathsep in str(folder):
        raise BadInput(
            f"--source cannot run from {folder}, which has a colon.",
            "Set SCOREWRIGHT_CACHE elsewhere.",
            cause="colon_in_path",
        )
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):  # a detached run may be using the folder, so an intact one is left alone
        present = {name: path for name, path in files_under(folder).items() if "__pycache__" not in path.parts}
        if read_source(present) != source:
            shutil.rmtree(folder, ignore_errors=True)
            for name, content in source.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(content)
    return Release(folder, ensure_python(folder / "pins" / HOST_LOCK, reporter, _python_version(attempt, reporter)))


def _python_version(attempt: Attempt, reporter: Reporter) -> str:
    """Returns the run's Python version if this host has it. A release builds its venv with the Python that runs it."""
    recorded = re.match(r"3\.\d+", attempt.environment.python or "")
    if recorded and interpreter_of(recorded[0]):
        return recorded[0]
    if recorded and not attempt.environment.base_image:
        reporter.note(f"warning: the run had Python {recorded[0]}, which is not installed, so {OUR_PYTHON} is used.")
    return OUR_PYTHON
