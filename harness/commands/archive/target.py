"""Writing into the folder that `pack` or `restore` fills."""

import fcntl
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from core.base.errors import BadInput, NoResources


@contextmanager
def claim_target(target: Path, source: Path, marker: str, owner: str) -> Iterator[None]:
    """Creates the target folder, and marks it as in progress by writing `owner` to the file `marker`.

    The folder must be new, empty, or left by an interrupted attempt with the same owner. The mark is locked meanwhile,
    and stays after an error.
    """
    if target.resolve().is_relative_to(source.resolve()) or source.resolve().is_relative_to(target.resolve()):
        raise BadInput(f"{target} and {source} overlap: one is inside the other.", "Name another folder with --out.")
    is_ours = (target / marker).is_file() and (target / marker).read_bytes() in (os.fsencode(owner), b"")
    if target.exists() and not is_ours and (not target.is_dir() or any(target.iterdir())):
        raise BadInput(f"{target} already exists, and is never overwritten.", "Name another folder with --out.")
    target.mkdir(parents=True, exist_ok=True)
    with (target / marker).open("ab", buffering=0) as mark:
        try:
            fcntl.flock(mark, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BadInput(f"another command is writing to {target}.", "Let it finish.") from None
        mark.truncate(0)
        mark.write(os.fsencode(owner))
        yield
        (target / marker).unlink()


def check_disk_space(target: Path, needed: int) -> None:
    written = sum(path.stat().st_size for path in target.rglob("*") if path.is_file())
    status = os.statvfs(target)
    if (free := status.f_bavail * status.f_frsize) < needed - written:
        raise NoResources(f"{target} needs {needed - written:,} more bytes, but {free:,} are free.", "Free some space.")


def write_durably(path: Path, temporary: Path, chunks: Iterable[bytes | bytearray]) -> None:
    with temporary.open("wb") as file:
        for chunk in chunks:
            file.write(chunk)
        file.flush()
        os.fsync(file.fileno())
    temporary.replace(path)
