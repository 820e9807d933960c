"""Snapshots the source for a runtime to run, so that editing the checkout cannot change a live run."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from core.base.hashing import sha256_of_files, sha256_of_listing
from harness.host.paths import PACKAGES, RESOURCES

CODE_PATTERNS = (
    *("core/**/*.py", "core/**/*.yaml", "harness/**/*.py", "harness/**/*.html"),
    *("trainer/**/*.py", "trainer/**/*.md"),
)
RESOURCE_PATTERNS = ("Dockerfile", "pins/base-image", "pins/*.txt", "pins/*/*.json", "recipes/*.yaml")


@dataclass(frozen=True)
class StagedSource:
    folder: Path
    sha256: str
    """The digest of all the files in the snapshot."""


def source_files() -> dict[str, Path]:
    """Returns the source files by their paths in a checkout, so that a checkout and its wheel have the same digest."""
    return {
        path.relative_to(root).as_posix(): path
        for root, patterns in ((PACKAGES, CODE_PATTERNS), (RESOURCES, RESOURCE_PATTERNS))
        for pattern in patterns
        for path in sorted(root.glob(pattern))
    }


def digest_of(files: dict[str, Path]) -> str:
    return sha256_of_listing(sha256_of_files(files))


def stage_source(folder: Path) -> StagedSource:
    copies = {}
    for name, path in source_files().items():
        copies[name] = folder / name
        copies[name].parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copies[name])
    # Ignore the umask, because an image built from this snapshot is shared by all the host's users.
    for path in folder.rglob("*"):
        path.chmod(0o755 if path.is_dir() else 0o644)
    return StagedSource(folder, digest_of(copies))
