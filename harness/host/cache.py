"""A content-addressed cache of prepared data, in the user's cache folder.

An entry is built in a temporary folder and renamed once complete, and its hashes are checked at each use. A process
that uses or builds an entry holds a shared lock inside it, so that no other process prunes it meanwhile.

Reference: environment > Variables > SCOREWRIGHT_CACHE_GB

How much prepared data is kept, by default {DEFAULT_LIMIT_GB} GB. Beyond that, the least recently used entries that are
not in use are evicted.

Rows, images, tokens and DPO's reference log-probabilities are kept in `prepared/` in the cache folder, which only you
can read. An entry is keyed by the files' contents, the settings, and the code that reads or tokenizes rows. Reference
log-probabilities also depend on the model, the training code, the environment and the hardware. An entry's hashes are
checked each time that it is used. It appears only when it is complete, so several runs can prepare data at once. It is
safe to delete while nothing is running.
"""

import fcntl
import hashlib
import json
import os
import re
import secrets
import shutil
import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from core.base.documents import Document
from core.base.errors import BadInput
from harness.host.input_files import InputFile, hash_files
from harness.host.paths import cache_folder
from harness.report.reporter import Reporter

READY, LOCK, CONTENT = "ready.json", "lock", "content"
PARTIAL = re.compile("partial-[0-9a-f]{16}")
DEFAULT_LIMIT_GB = 20
SECONDS_TO_TAKE_A_LOCK = 60


class Ready(Document):
    files: dict[str, str]
    size: int


def cache_key(prefix: str, *inputs: object) -> str:
    return f"{prefix}-{hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()[:32]}"


class Cache(ExitStack):
    """An open cache. The folders that it returns are safe from pruning until it is closed."""

    def __init__(self, fallback: Path, reporter: Reporter) -> None:
        super().__init__()
        self._limit = _limit_bytes()
        self._files: dict[Path, list[InputFile]] = {}
        self.folder = cache_folder() / "prepared"
        with suppress(OSError):
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # it holds the user's data
        if not os.access(self.folder, os.W_OK):
            reporter.note(f"{self.folder} cannot be written, so prepared data is not kept. Set SCOREWRIGHT_CACHE.")
            self.folder = fallback / "cache"
            self.folder.mkdir(exist_ok=True)

    def find(self, key: str) -> Path | None:
        entry = self.folder / key
        with ExitStack() as held, suppress(OSError, BadInput):
            fcntl.flock(held.enter_context((entry / LOCK).open("rb")), fcntl.LOCK_SH)
            ready, files = Ready.read(entry / READY), _hash_content(entry)
            if ready.files == _ready(files).files:
                os.utime(entry / LOCK)
                self.push(held.pop_all())
                self._files[entry / CONTENT] = files
                return entry / CONTENT
        _remove_if_unused(entry)
        return None

    def files(self, content: Path, *names: str) -> list[InputFile]:
        """Returns files of a folder that `find` or `publish` gave, with the hashes that they had then."""
        return [file for file in self._files[content] if file.name in names]

    def new_folder(self) -> Path:
        """Returns an empty folder for the caller to fill and `publish`. If never published, it is deleted on close."""
        entry = self.folder / f"partial-{secrets.token_hex(8)}"
        (entry / CONTENT).mkdir(parents=True)
        self.callback(shutil.rmtree, entry, ignore_errors=True)
        fcntl.flock(self.enter_context((entry / LOCK).open("w+b")), fcntl.LOCK_SH)
        return entry / CONTENT

    def publish(self, key: str, content: Path) -> Path:
        entry, files = content.parent, _hash_content(content.parent)
        _ready(files).write(entry / READY)
        with suppress(OSError):  # if another run published this key first, keep using the private copy
            entry = entry.rename(self.folder / key)
        self._files[entry / CONTENT] = [replace(file, path=entry / CONTENT / file.name) for file in files]
        self._prune()
        return entry / CONTENT

    def adopt(self, key: str, folder: Path) -> Path:
        """Moves the contents of `folder` into a new entry, and publishes it."""
        content = self.new_folder()
        for path in folder.iterdir():
            shutil.move(path, content)
        return self.publish(key, content)

    def _prune(self) -> None:
        """Deletes abandoned partial entries, then the least recently used ones until the cache is within its limit."""
        entries = []
        for entry in self.folder.iterdir():
            with suppress(OSError, BadInput):
                if not PARTIAL.fullmatch(entry.name):
                    entries.append(((entry / LOCK).stat().st_mtime, Ready.read(entry / READY).size, entry))
                elif time.time() - entry.stat().st_mtime > SECONDS_TO_TAKE_A_LOCK:
                    _remove_if_unused(entry)
        room = self._limit
        for _, size, entry in sorted(entries, reverse=True):
            room -= size
            if room < 0:
                _remove_if_unused(entry)


def _limit_bytes() -> float:
    given = os.environ.get("SCOREWRIGHT_CACHE_GB") or DEFAULT_LIMIT_GB
    try:
        return 1e9 * float(given)
    except ValueError:
        raise BadInput(
            f"SCOREWRIGHT_CACHE_GB is {given!r}.", "Set it to a number, such as 20.", cause="bad_variable"
        ) from None


def _hash_content(entry: Path) -> list[InputFile]:
    paths = (path for path in (entry / CONTENT).rglob("*") if path.is_file())
    return hash_files({path.relative_to(entry / CONTENT).as_posix(): path for path in paths})


def _ready(files: list[InputFile]) -> Ready:
    return Ready(files={f"{CONTENT}/{file.name}": file.sha256 for file in files}, size=sum(file.size for file in files))


def _remove_if_unused(entry: Path) -> None:
    with suppress(OSError), (entry / LOCK).open("a+b") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        shutil.rmtree(entry.rename(entry.with_name(f"partial-{secrets.token_hex(8)}")), ignore_errors=True)
