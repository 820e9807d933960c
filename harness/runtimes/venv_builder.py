"""Finds or builds a Python environment that has a stack's locked packages."""

import shutil
import subprocess
import sys
from pathlib import Path

from filelock import FileLock
from uv import find_uv_bin

from core.base.errors import RunFailed
from core.base.package_versions import differences
from harness.console.reporter import Reporter
from harness.host.paths import PINS, cache_folder
from harness.host.stacks import Stack


def built_environment(stack: Stack) -> Path:
    python = f"py{sys.version_info.major}.{sys.version_info.minor}"
    return cache_folder() / "environments" / f"{python}-{stack.lock_sha256[:16]}"


def find_python(stack: Stack) -> Path | None:
    """Returns an interpreter that has the locked packages, or None if one has yet to be built."""
    if not differences(stack.lock):
        return Path(sys.executable)
    python = built_environment(stack) / "bin" / "python"
    return python if (built_environment(stack) / "ready").exists() and python.exists() else None


def ensure_python(stack: Stack, reporter: Reporter) -> Path:
    if python := find_python(stack):
        return python
    folder = built_environment(stack)
    folder.parent.mkdir(parents=True, exist_ok=True)
    reporter.stage(f"Installing the training stack into {folder} (once: 8 GB and some minutes)")
    python = folder / "bin" / "python"
    with FileLock(f"{folder}.lock"):
        if find_python(stack) is None:
            shutil.rmtree(folder, ignore_errors=True)
            _uv("venv", "--no-project", "--python", sys.executable, folder)
            _uv(
                *("pip", "install", "--python", python, "--compile-bytecode", "--require-hashes"),
                *("--build-constraints", "build.txt", "--requirements", stack.lock_name),
            )
            (folder / "ready").touch()
    return python


def _uv(*arguments: str | Path) -> None:
    # Run in pins/ with relative paths, because uv splits a constraints path at its spaces.
    done = subprocess.run([find_uv_bin(), "--quiet", *arguments], cwd=PINS, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RunFailed(
            "\n".join(["the training stack could not be installed.", *done.stderr.strip().splitlines()[-12:]]),
            "It needs 8 GB of disk (SCOREWRIGHT_CACHE sets the folder) and a package index (UV_DEFAULT_INDEX).",
        )
