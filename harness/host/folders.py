"""Folders that stay whole through a kill, and paths that stay valid through a move."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from core.base.errors import BadInput
from core.stored.run_folder import RunFolder

# Writes a command's output folder so that a kill leaves no part of it in place, and a rerun clears what it left.
# The files are built in a hidden staging folder, under a lock that shows whether its command is alive. Nothing
# outside such a folder is ever deleted.


STAGING = ".scorewright-partial"
LOCK, BUILDING, COMPLETE = "lock", "building", "complete"
ANOTHER_OUT = "Name another folder with --out."


def refuse_used(out: Path) -> None:
    """Clears what killed commands left in and beside `out`, and then raises unless it is new or empty."""
    place = out.resolve()
    # Another's that has no files yet may be about to be locked.
    others = [each.parent for each in place.parent.glob(f".*{STAGING}/{BUILDING}")]
    for staging in filter(os.path.isdir, (place / STAGING, _beside(place), *others)):
        with suppress(BadInput, OSError), _holding(staging):
            pass
    _refuse_contents(out)


def _refuse_contents(out: Path) -> None:
    if os.path.lexists(out) and not (out.is_dir() and {each.name for each in out.iterdir()} <= {STAGING, "lost+found"}):
        raise BadInput(f"{out} already exists, and is never overwritten.", ANOTHER_OUT)


@contextmanager
def staged(out: Path) -> Iterator[Path]:
    """Yields an empty folder, whose contents become those of `out` unless an error is raised."""
    is_new = not out.exists()  # otherwise it may be a mount point, which cannot be renamed onto
    staging = _beside(out.resolve()) if is_new else out / STAGING
    with _holding(staging):
        (staging / BUILDING).mkdir()
        yield staging / BUILDING
        _refuse_contents(out)
        (staging / BUILDING).rename(out if is_new else staging / COMPLETE)


def _beside(out: Path) -> Path:
    return out.parent / f".{out.name}{STAGING}"


@contextmanager
def _holding(staging: Path) -> Iterator[None]:
    with ExitStack() as held:
        held.callback(_remove_if_empty, staging)  # once the lock is closed, since NFS keeps an open file
        staging.mkdir(parents=True, exist_ok=True)
        if staging.is_symlink():
            raise BadInput(f"{staging} is a link, where the output would be built.", "Remove the link.")
        lock = held.enter_context((staging / LOCK).open("ab"))
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BadInput(
                f"another command is writing there, in {staging}.", f"Let it finish. {ANOTHER_OUT}"
            ) from None
        held.callback((staging / LOCK).unlink, missing_ok=True)
        held.callback(_clear, staging)
        _clear(staging)
        yield


def _clear(staging: Path) -> None:
    """Deletes files that were being built. Complete ones are moved up, in the order in which they were written."""
    shutil.rmtree(staging / BUILDING, ignore_errors=True)
    for path in sorted((staging / COMPLETE).glob("*"), key=lambda each: (each.stat().st_mtime_ns, each.is_file())):
        if not os.path.lexists(staging.parent / path.name):
            path.rename(staging.parent / path.name)
    _remove_if_empty(staging / COMPLETE)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


# Paths into a run folder that stay valid when it is renamed or moved within its file system.


def via_descriptor(run: RunFolder) -> RunFolder:
    """Returns the same folder, addressed through a file descriptor. Its paths are valid only in this process."""
    return replace(run, root=Path(f"/proc/self/fd/{os.open(run.root, os.O_PATH)}"))


def current_location(run: RunFolder) -> RunFolder:
    """Returns the folder at its current real path, undoing `via_descriptor`."""
    return replace(run, root=run.root.resolve())


def with_current_location(message: str, run: RunFolder) -> str:
    return message.replace(f"{run.root}/", f"{run.root.resolve()}/")
