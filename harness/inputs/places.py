"""A folder and a hub repository, behind one interface: the names of its files, and a path for each."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

from harness.inputs.pins import Manifest
from harness.reporting import Reporter
from trainer.errors import BadInput, NoResources

RepoType = Literal["model", "dataset"]
HUB_TIMEOUT_SECONDS = 30


class Place(Protocol):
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
            raise BadInput(f"{path} is a link to a file that is gone.", "Copy it again, with `cp -L`.")
        return path


def open_folder(path: Path, deep: bool) -> Folder:
    def refuse(error: OSError) -> None:
        raise BadInput(f"{error.filename} cannot be read: {error.strerror}.") from error

    names = []
    for parent, folders, files in os.walk(path, onerror=refuse, followlinks=True):
        folders[:] = [name for name in folders if deep and not name.startswith(".")]
        names += [Path(parent, name).relative_to(path).as_posix() for name in files if not name.startswith(".")]
    return Folder(path, sorted(names))


@dataclass(frozen=True)
class HubRepo:
    repo: str
    repo_type: RepoType
    revision: str
    names: list[str]
    reporter: Reporter

    def fetch(self, name: str) -> Path:
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        cached = try_to_load_from_cache(self.repo, name, revision=self.revision, repo_type=self.repo_type)
        if isinstance(cached, str):
            return Path(cached)
        self.reporter.stage(f"Downloading {self.repo}: {name}")
        try:
            return Path(hf_hub_download(self.repo, name, revision=self.revision, repo_type=self.repo_type))
        except (OSError, ValueError) as error:
            raise NoResources(
                f"{name} of {self.repo} could not be downloaded: {_first_line(error)}",
                "Check the network and the free space in the hub's cache (HF_HOME), then run this again.",
            ) from error


def open_hub_repo(
    repo: str, repo_type: RepoType, revision: str | None, manifest: Manifest | None, reporter: Reporter
) -> HubRepo:
    if manifest and manifest.revision and manifest.source.lower() == repo.lower():
        revision = revision or manifest.revision
        if manifest.complete and manifest.revision.startswith(revision):
            return HubRepo(manifest.source, repo_type, manifest.revision, sorted(manifest.files), reporter)

    from huggingface_hub import HfApi
    from huggingface_hub.errors import HfHubHTTPError
    from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

    disable_progress_bars()
    try:
        info = HfApi().repo_info(repo, repo_type=repo_type, revision=revision, timeout=HUB_TIMEOUT_SECONDS)
    except (OSError, ValueError) as error:
        if cached := _cached_repo(repo, repo_type, revision, reporter):
            reporter.note(f"The hub gave no listing of {repo}, so the files in its cache are used.")
            return cached
        status = error.response.status_code if isinstance(error, HfHubHTTPError) and error.response is not None else 0
        if 400 <= status < 429 or isinstance(error, ValueError):
            at = f" at revision {revision}" if revision else ""
            raise BadInput(
                f"{repo} is not a path here, and the hub has no such {repo_type}{at} that you may read.",
                "Check the name. A private or gated one needs HF_TOKEN.",
            ) from error
        raise NoResources(
            f"{repo} is not a path here or in the hub's cache, and the hub does not answer: {_first_line(error)}",
            "Check the name and the network, or download it elsewhere and name its folder.",
        ) from error
    assert info.sha is not None
    return HubRepo(repo, repo_type, info.sha, sorted(file.rfilename for file in info.siblings or ()), reporter)


def _cached_repo(repo: str, repo_type: RepoType, revision: str | None, reporter: Reporter) -> HubRepo | None:
    from huggingface_hub import snapshot_download

    try:
        snapshot = Path(snapshot_download(repo, repo_type=repo_type, revision=revision, local_files_only=True))
    except (OSError, ValueError):
        return None
    return HubRepo(repo, repo_type, snapshot.name, open_folder(snapshot, deep=True).names, reporter)


def _first_line(error: Exception) -> str:
    # A signed download address is a credential.
    return re.sub(r"\?\S+", "", str(error).strip().partition("\n")[0])[:300]
