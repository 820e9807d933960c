"""The places that an input's files come from: a folder, or a Hugging Face Hub repository and its cache.

Reference: layouts > Folders and the hub > Downloads

A hub data set is downloaded on the host, at `data.revision`, into the usual Hugging Face cache.

- If the hub is unreachable, the cache is used if it has every file of the split, according to the pin or to the listing
  that the download saved in `HF_HOME/assets`. Otherwise the run is refused, and the missing files are listed.
- If the cache has no listing, because another program filled it, the run is refused, since files may be missing. To
  accept the cached files, name their folder as the data: the error gives it. A split is known to be whole, and is used,
  if it has every shard of `data/train-00002-of-00020.parquet` or the like, or the files that the run's own receipt
  lists. `pin` refuses in any case.
- After a 429, a request is retried up to 6 times, each after the delay that the hub asks for, capped at 5 minutes.
- After a 401 or 403, the error says that the repository is gated or private. Request access, and set `HF_TOKEN`.
"""

import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal, Protocol, TypeVar
from urllib.parse import quote

from core.base.documents import Document
from core.base.errors import BadInput, NoResources, ScorewrightError, listing
from harness.host.pins import Manifest
from harness.report.reporter import Reporter

RepoType = Literal["model", "dataset"]
Result = TypeVar("Result")
TIMEOUT_SECONDS = 30
TOO_MANY_REQUESTS = 429
XET_TOO_MANY_REQUESTS = "(429 Too Many Requests)"
"""hf_xet's errors have no response, so this part of their text is all that shows the status."""
MAX_RETRIES = 6
MAX_WAIT_SECONDS = 300
NO_ACCESS = (401, 403)
COMMIT = re.compile("[0-9a-f]{40}")
NUMBERED_SHARD = re.compile(r"(.*-)(\d{5})(-of-(\d{5})\.[\w.]+)")
WAIT_OR_LOG_IN = "The hub limits requests. Try again in a few minutes, or set HF_TOKEN for a higher limit."
ASK_FOR_ACCESS = "Ask for access on its hub page, and set HF_TOKEN to a read token of the same account."


class Place(Protocol):
    """Lists and fetches an input's files."""

    @property
    def names(self) -> list[str]: ...

    @property
    def revision(self) -> str | None: ...

    def fetch(self, name: str) -> Path: ...


@dataclass(frozen=True)
class Folder:
    path: Path
    names: list[str]
    revision: None = None

    def fetch(self, name: str) -> Path:
        path = self.path / name
        if not path.is_file():
            raise BadInput(
                f"{path} is a link to a file that is gone.", "Copy it again, with `cp -L`.", cause="broken_link"
            )
        return path


def refuse_unreadable(error: OSError) -> None:
    """For `os.walk`, which would otherwise leave the folder out in silence."""
    raise BadInput(f"{error.filename} cannot be read: {error.strerror}.", cause="unreadable") from error


def open_folder(path: Path, deep: bool) -> Folder:
    names = []
    for parent, folders, files in os.walk(path, onerror=refuse_unreadable, followlinks=True):
        folders[:] = [name for name in folders if deep and not name.startswith(".")]
        names += [Path(parent, name).relative_to(path).as_posix() for name in files if not name.startswith(".")]
    return Folder(path, sorted(names))


class Listing(Document):
    """The names of all of a commit's files, saved because the hub's cache knows only the downloaded ones."""

    revision: str
    names: list[str]


@dataclass(frozen=True)
class HubRepo:
    """One commit of a repository. Where the hub does not answer, it is read from the hub's cache."""

    repo: str
    repo_type: RepoType
    revision: str
    names: list[str]
    reporter: Reporter
    is_reachable: bool = True
    is_listed: bool = True
    """False if `names` has only the cached files, so it may be incomplete."""
    is_forbidden: bool = False

    def fetch(self, name: str) -> Path:
        from huggingface_hub import hf_hub_download

        if cached := self._cached(name):
            return cached
        self.reporter.stage(f"Downloading {self.repo}: {name}")
        try:
            path = _with_retries(
                lambda: hf_hub_download(self.repo, name, revision=self.revision, repo_type=self.repo_type),
                self.reporter,
            )
        except (OSError, ValueError, RuntimeError) as error:  # hf_xet raises all three
            raise self._download_error(name, error) from error
        return Path(path)

    def require_cached(self, names: list[str]) -> None:
        """When offline, raises unless the cache has all these files, and the other shards that their names imply."""
        if self.is_reachable:
            return
        wanted = sorted({*names, *(() if self.is_listed else _all_shards(names))})
        if missing := [name for name in wanted if not self._cached(name)]:
            shortfall = (
                f"its cache has only {len(wanted) - len(missing):,} of the {len(wanted):,} files that are needed of "
                f"{self.repo}. It lacks:\n{listing(missing, 3)}"
            )
            if self.is_forbidden:
                raise BadInput(
                    f"the hub says that {self.repo} is gated or private, and {shortfall}",
                    ASK_FOR_ACCESS,
                    cause="hub_forbidden",
                )
            raise NoResources(
                f"the hub does not answer, and {shortfall}",
                "Run this once where the hub can be reached, with the same HF_HOME, to fetch the rest.",
                cause="hub_unreachable",
            )

    def _cached(self, name: str) -> Path | None:
        from huggingface_hub import try_to_load_from_cache

        cached = try_to_load_from_cache(self.repo, name, revision=self.revision, repo_type=self.repo_type)
        return Path(cached) if isinstance(cached, str) else None

    def _download_error(self, name: str, error: Exception) -> ScorewrightError:
        status, _ = _status_and_wait(error)
        if status in NO_ACCESS:
            return BadInput(
                f"{self.repo} is gated or private: the hub refuses {name} ({status}).",
                ASK_FOR_ACCESS,
                cause="hub_forbidden",
            )
        if status == TOO_MANY_REQUESTS:
            return NoResources(
                f"{name} of {self.repo} could not be downloaded: too many requests.",
                WAIT_OR_LOG_IN,
                cause="hub_rate_limit",
            )
        return NoResources(
            f"{name} of {self.repo} could not be downloaded: {_first_line(error)}",
            "Check the network and the free space in the hub's cache (HF_HOME), then run this again.",
            cause="download_failed",
        )


def open_hub_repo(
    repo: str, repo_type: RepoType, revision: str | None, manifest: Manifest | None, reporter: Reporter
) -> HubRepo:
    if manifest and manifest.revision and manifest.source.lower() == repo.lower():
        revision = revision or manifest.revision
        if manifest.complete and manifest.revision.startswith(revision):
            return HubRepo(manifest.source, repo_type, manifest.revision, sorted(manifest.files), reporter)

    from huggingface_hub import HfApi
    from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

    disable_progress_bars()
    ask = partial(HfApi().repo_info, repo, repo_type=repo_type, revision=revision, timeout=TIMEOUT_SECONDS)
    # A commit's files never change, so if its listing is saved, do not wait out a rate limit.
    has_saved_listing = COMMIT.fullmatch(revision or "") and _listing_path(repo, repo_type, revision).exists()
    try:
        info = ask() if has_saved_listing else _with_retries(ask, reporter)
    except (OSError, ValueError) as error:
        status, _ = _status_and_wait(error)
        if cached := _cached_repo(repo, repo_type, revision, reporter):
            if has_saved_listing and status == TOO_MANY_REQUESTS:
                return replace(cached, is_reachable=True)
            reporter.note(f"The hub gave no listing of {repo}, so the files in its cache are used.")
            return replace(cached, is_forbidden=status in NO_ACCESS)
        if 400 <= status < TOO_MANY_REQUESTS or isinstance(error, ValueError):
            at = f" at revision {revision}" if revision else ""
            raise BadInput(
                f"{repo} is not a path here, and the hub has no such {repo_type}{at} that you may read.",
                "Check the name. A private or gated one needs HF_TOKEN.",
                cause="no_such_repo",
            ) from error
        raise NoResources(
            f"{repo} is not a path here or in the hub's cache, and the hub does not answer: {_first_line(error)}",
            WAIT_OR_LOG_IN
            if status == TOO_MANY_REQUESTS
            else "Check the name and the network, or download it elsewhere and name its folder.",
            cause="hub_unreachable",
        ) from error
    assert info.sha is not None
    found = Listing(revision=info.sha, names=sorted(file.rfilename for file in info.siblings or ()))
    with suppress(OSError):  # a shared cache may be read-only
        for name in {info.sha, revision}:
            path = _listing_path(repo, repo_type, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            found.write(path)
    return HubRepo(repo, repo_type, found.revision, found.names, reporter)


def _cached_repo(repo: str, repo_type: RepoType, revision: str | None, reporter: Reporter) -> HubRepo | None:
    from huggingface_hub import snapshot_download

    snapshot = None
    with suppress(OSError, ValueError):
        snapshot = Path(snapshot_download(repo, repo_type=repo_type, revision=revision, local_files_only=True))
    if (path := _listing_path(repo, repo_type, snapshot.name if snapshot else revision)).exists():
        kept = Listing.read(path)
        return HubRepo(repo, repo_type, kept.revision, kept.names, reporter, is_reachable=False)
    if snapshot is None:
        return None
    names = open_folder(snapshot, deep=True).names
    return HubRepo(repo, repo_type, snapshot.name, names, reporter, is_reachable=False, is_listed=False)


def _listing_path(repo: str, repo_type: RepoType, revision: str | None) -> Path:
    """Returns the path of a saved listing. It is under HF_HOME, so it is copied to an offline host with the files."""
    from huggingface_hub.constants import HF_ASSETS_CACHE

    name = quote(f"{repo_type}/{repo}@{revision or 'main'}", safe="")
    return Path(HF_ASSETS_CACHE, "scorewright", f"{name}.json")


def _all_shards(names: list[str]) -> list[str]:
    """Returns every shard that the names imply: `train-00002-of-00003.parquet` implies two others.

    Most data sets number their shards from 0, and some from 1.
    """
    shards = [match for name in names if (match := NUMBERED_SHARD.fullmatch(name))]
    from_one = {(match[1], match[3]) for match in shards if match[2] == match[4]}
    return [
        f"{stem}{number + ((stem, ending) in from_one):05}{ending}"
        for stem, ending, count in {(match[1], match[3], int(match[4])) for match in shards}
        for number in range(count)
    ]


def _with_retries(request: Callable[[], Result], reporter: Reporter) -> Result:
    """Calls `request`, retrying on HTTP 429. huggingface_hub retries server errors, but not rate limits."""
    for retry in range(MAX_RETRIES):
        try:
            return request()
        except (OSError, RuntimeError) as error:
            status, asked_seconds = _status_and_wait(error)
            if status != TOO_MANY_REQUESTS:
                raise
            seconds = min(2**retry if asked_seconds is None else asked_seconds, MAX_WAIT_SECONDS)
            reporter.stage(f"The hub has had too many requests. Trying again in {seconds} s")
            time.sleep(seconds)
    return request()


def _status_and_wait(error: Exception) -> tuple[int, int | None]:
    """Returns the HTTP status behind an error (0 if none), and the seconds that the hub asks the client to wait."""
    for each in (error, error.__cause__):
        if (response := getattr(each, "response", None)) is not None:
            wait = response.headers.get("Retry-After") or response.headers.get("RateLimit", "").rpartition("t=")[2]
            return response.status_code, int(wait) if wait.isdecimal() else None
    return TOO_MANY_REQUESTS if XET_TOO_MANY_REQUESTS in str(error) else 0, None


def _first_line(error: Exception) -> str:
    # Strip query strings, because a signed download URL is a credential.
    return re.sub(r"\?\S+", "", str(error).strip().partition("\n")[0])[:300]
