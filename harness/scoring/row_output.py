"""Where `score`, `generate` and `best-of-n` put their rows: stdout, or a file that appears once it is complete."""

import fcntl
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from core.base.documents import sync
from core.base.errors import BadInput
from harness.console.terminal import echo
from harness.scoring.json_values import as_json
from harness.scoring.kept_results import KeptResults
from harness.scoring.model_launcher import ModelLauncher
from harness.scoring.outputs import refuse_existing_file
from harness.scoring.row_formats import RowFormat, Write


class NoResults(BadInput):
    """No row got a result. Raise it inside `row_writer`, so that no file is left to look like a finished one."""

    def __init__(self, result: str, rows: int, first_reason: str | None) -> None:
        if rows:
            problem = f"no row got {result}, of {rows:,}. The first reason is {first_reason}"
            super().__init__(problem, "Fix the rows or the settings. With `--out -`, each row shows its reason.")
        else:
            super().__init__("there are no rows.", "Check --data, and data.where if you gave it.")


def output_file(out: Path | None, prints_json: bool) -> Path | None:
    """Returns the file that `--out` names, or None for stdout. Call it first, since it refuses a bad name."""
    if out == Path("-") and prints_json:
        raise BadInput("--out - and --json would both print to stdout.", "Give --out a file, or leave --json out.")
    if out is None or out == Path("-"):
        return None
    RowFormat.of(out)
    refuse_existing_file(out)
    return out


@contextmanager
def row_writer(out: Path | None, models: ModelLauncher) -> Iterator[Write]:
    """Open it before the models run, so that a bad path fails early, and so that their results are kept."""
    if out is None:
        yield lambda record: echo(json.dumps(as_json(record)))  # all ASCII, so safe in any terminal and locale
        return
    form, note = RowFormat.of(out), models.session.reporter.note
    with _partial_folder(out) as folder:
        models.kept = kept = KeptResults(folder, note)
        unfinished = folder / "output"
        try:
            with unfinished.open("wb") as file, form.writer(file, folder) as write:
                yield write
            sync(unfinished)  # before the results that could write it again are deleted
            refuse_existing_file(out)  # hours may have passed
            unfinished.rename(out)
        except BaseException as error:
            unfinished.unlink(missing_ok=True)
            if isinstance(error, NoResults):
                kept.discard()
            if progress := kept.progress():
                note(f"Kept {progress} in {folder}. Run the same command to go on from there.")
            elif kept.is_empty():
                shutil.rmtree(folder, ignore_errors=True)
            raise
        # On NFS the open lock file can keep the folder from going.
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _partial_folder(out: Path) -> Iterator[Path]:
    """Locks the folder beside `out` that has its unfinished work. It is hidden, so that it is never read as data."""
    folder = out.with_name(f".{out.name}.partial")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / "lock").open("ab")
    except OSError as error:
        raise BadInput(f"{out} cannot be written: {error.strerror}.") from error
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BadInput(f"another command is writing {out}.", "Wait for it, or name another file.") from None
        yield folder
    if not (folder / "lock").exists():
        with suppress(OSError):
            folder.rmdir()
