"""Paths into a run folder that stay valid when it is renamed or moved within its file system."""

import os
from dataclasses import replace
from pathlib import Path

from core.protocol.run_folder import RunFolder


def via_descriptor(run: RunFolder) -> RunFolder:
    """Returns the same folder, addressed through a file descriptor. Its paths are valid only in this process."""
    return replace(run, root=Path(f"/proc/self/fd/{os.open(run.root, os.O_PATH)}"))


def current_location(run: RunFolder) -> RunFolder:
    """Returns the folder at its current real path, undoing `via_descriptor`."""
    return replace(run, root=run.root.resolve())


def with_current_location(message: str, run: RunFolder) -> str:
    return message.replace(f"{run.root}/", f"{run.root.resolve()}/")
