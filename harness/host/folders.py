"""Writes a command's output folder so that a kill leaves no part of it in place, and a rerun clears what it left.

The files are built in a hidden staging folder, under a lock that shows whether its command is alive. Nothing outside
such a folder is ever deleted.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from core.base.errors import BadInput
from core.stored.run_folder import RunFolder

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
        raise BadInput(f"{out} already exists, and is never overwritten.", ANOTHER_OUT, cause="output_exists")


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
    from filelock import FileLock, Timeout  # slow to import, and most commands write no such folder

    with ExitStack() as held:
        held.callback(_remove_if_empty, staging)  # once the lock is closed, since NFS keeps an open file
        staging.mkdir(parents=True, exist_ok=True)
        if staging.is_symlink():
            raise BadInput(
                f"{staging} is a link, where the output would be built.", "Remove the link.", cause="staging_is_link"
            )
        try:
            held.enter_context(FileLock(staging / LOCK, timeout=0))
        except Timeout:
            raise BadInput(
                f"another command is writing there, in {staging}.",
                f"Let it finish. {ANOTHER_OUT}",
                cause="output_in_use",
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


def descriptor_path(folder: Path) -> Path:
    """Returns a path to the folder that stays valid if it is moved within its file system, in this process only."""
    return Path(f"/proc/self/fd/{os.open(folder, os.O_PATH)}")


def current_location(run: RunFolder) -> RunFolder:
    """Returns the folder at its current real path, undoing `descriptor_path`."""
    return replace(run, root=run.root.resolve())


def with_current_location(message: str, run: RunFolder) -> str:
    return message.replace(f"{run.root}/", f"{run.root.resolve()}/")
