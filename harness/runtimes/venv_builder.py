"""Finds or builds a Python environment that has a lock's packages."""

import shutil
import subprocess
import sys
from pathlib import Path

from filelock import FileLock
from uv import find_uv_bin

from core.base.errors import RunFailed
from core.base.hashing import sha256_of_file
from core.base.package_versions import differences, locked_versions
from harness.console.reporter import Reporter
from harness.host.paths import cache_folder
from harness.host.stacks import STACKS

OUR_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
HOST_LOCK = "host.txt"
BUILD_LOCK = "build.txt"
"""Beside each lock: the packages that build those of its packages that have no wheel."""


def built_environment(lock: Path, version: str = OUR_PYTHON) -> Path:
    return cache_folder() / "environments" / f"py{version}-{sha256_of_file(lock)[:16]}"


def find_python(lock: Path, version: str = OUR_PYTHON) -> Path | None:
    """Returns an interpreter that has the locked packages, or None if one has yet to be built."""
    if version == OUR_PYTHON and not differences(lock):
        return Path(sys.executable)
    # The image, where Compose runs the harness, and `make test` put the other stacks' venvs beside this one.
    for venv in (Path(sys.prefix + stack.venv_suffix) for stack in STACKS.values() if stack.venv_suffix):
        if venv.is_dir() and not differences(lock, venv / "lib" / f"python{version}" / "site-packages"):
            return venv / "bin" / "python"
    python = built_environment(lock, version) / "bin" / "python"
    return python if (built_environment(lock, version) / "ready").exists() and python.exists() else None


def interpreter_of(version: str) -> str | None:
    """Returns this host's interpreter of a version such as 3.12, if it has one."""
    if version == OUR_PYTHON:
        return sys.executable
    found = run_uv("python", "find", "--no-project", "--system", "--no-python-downloads", version)
    return None if found.returncode else found.stdout.strip()


def ensure_python(lock: Path, reporter: Reporter, version: str = OUR_PYTHON) -> Path:
    if python := find_python(lock, version):
        return python
    folder = built_environment(lock, version)
    folder.parent.mkdir(parents=True, exist_ok=True)
    what = "the training stack" if "torch" in locked_versions(lock) else "that release's packages"
    reporter.stage(
        f"Installing {what} into {folder} (once: up to 8 GB, less if another stack is there, and some minutes)"
    )
    python = folder / "bin" / "python"
    create = "venv", "--no-project", "--python", interpreter_of(version) or version, folder
    install = "pip", "install", "--python", python, "--compile-bytecode", "--require-hashes"
    # Run beside the lock with relative paths, because uv splits a constraints path at its spaces.
    locks = "--build-constraints", BUILD_LOCK, "--requirements", lock.name
    with FileLock(f"{folder}.lock"):
        if find_python(lock, version) is None:
            shutil.rmtree(folder, ignore_errors=True)
            for arguments in (create, (*install, *locks)):
                if (done := run_uv(*arguments, cwd=lock.parent)).returncode:
                    raise RunFailed(
                        "\n".join([f"{what} could not be installed.", *done.stderr.strip().splitlines()[-12:]]),
                        "It needs 8 GB of disk (SCOREWRIGHT_CACHE sets the folder), and a package index "
                        "(UV_DEFAULT_INDEX) or a bundle's wheels.",
                    )
            (folder / "ready").touch()
    return python


def run_uv(*arguments: str | Path, cwd: Path | None = None) -> "subprocess.CompletedProcess[str]":
    return subprocess.run([find_uv_bin(), "--quiet", *arguments], cwd=cwd, capture_output=True, text=True, check=False)
