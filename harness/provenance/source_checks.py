"""Checks the archives of Scorewright's source that a run or a bundle keeps."""

from pathlib import Path

from core.base.errors import BadInput
from core.protocol.run_folder import RunFolder
from harness.host.source_archive import read_archive


def damaged_sources(run: RunFolder) -> dict[str, str]:
    """Returns the archives in source/ that do not hold the source that their names give, each with the reason."""
    damaged = {}
    for name, path in source_archives(run).items():
        try:
            read_archive(path, path.stem)
        except BadInput:
            damaged[name] = "does not hold the source with that digest"
    return damaged


def source_archives(run: RunFolder) -> dict[str, Path]:
    return {path.relative_to(run.root).as_posix(): path for path in sorted(run.sources.glob("*.zip"))}
