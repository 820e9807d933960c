"""The git commit that this installation of Scorewright came from."""

import json
import shutil
import subprocess
from importlib import metadata
from typing import TypedDict

from harness.host.paths import IS_INSTALLED, PACKAGES


class GitState(TypedDict):
    git_commit: str | None
    git_dirty: bool | None


def git_state() -> GitState:
    if IS_INSTALLED:
        origin = json.loads(metadata.distribution("scorewright").read_text("direct_url.json") or "{}")
        return {"git_commit": origin.get("vcs_info", {}).get("commit_id"), "git_dirty": None}
    changes = _git("status", "--porcelain")
    return {"git_commit": _git("rev-parse", "HEAD"), "git_dirty": None if changes is None else bool(changes)}


def _git(*arguments: str) -> str | None:
    if not (PACKAGES / ".git").exists() or shutil.which("git") is None:
        return None
    command = ["git", "--no-optional-locks", "-C", str(PACKAGES), *arguments]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    return done.stdout.strip() if done.returncode == 0 else None
