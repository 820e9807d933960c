"""Starts the trainer as a child process, with its inputs linked into a temporary folder.

Reference: environment > Variables > SCOREWRIGHT_COMPOSE_BASE

Compose sets it to its base image, for the receipt. Do not set it yourself.

Reference: environment > Runtimes > venv

It uses the current interpreter if its packages match the lock file, and otherwise an environment that is built once in
the cache folder, one for each stack. uv links both to the files in its own cache, so torch is stored once if that cache
and `SCOREWRIGHT_CACHE` are on one file system. The second then adds about 0.5 GB. A venv named like the current one,
with `-5` appended, is used instead if it matches the lock. `make test` makes such a `.venv-5`.
"""

import os
import shutil
import site
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
from filelock import FileLock
from uv import find_uv_bin

from core.base.errors import RunFailed
from core.base.hashing import sha256_of_file
from core.base.package_versions import differences, locked_versions
from core.protocol.findings import InstalledSoftware
from harness.host.machine import free_disk
from harness.host.paths import STACKS, cache_folder
from harness.host.source import StagedSource
from harness.report.reporter import Reporter
from harness.report.terminal import byte_size
from harness.runtimes.base import RUNTIME_BYTES, Diagnosis, GpuHost, Runtime, Wait
from harness.runtimes.launch import Launch

OUR_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
HOST_LOCK = "host.txt"
BUILD_LOCK = "build.txt"
"""Beside each lock: the packages that build those of its packages that have no wheel."""
HOST_SETTINGS = ("PATH", "LD_LIBRARY_PATH")
"""Inherited, so that the trainer finds the system's programs and the NVIDIA driver's libraries."""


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
                        cause="install_failed",
                    )
            (folder / "ready").touch()
    return python


def run_uv(*arguments: str | Path, cwd: Path | None = None) -> "subprocess.CompletedProcess[str]":
    return subprocess.run([find_uv_bin(), "--quiet", *arguments], cwd=cwd, capture_output=True, text=True, check=False)


class VenvRuntime(Runtime):
    name = "venv"
    python: Path
    source: StagedSource

    def examine(self, gpus: GpuHost | None) -> Iterator[Diagnosis]:
        if python := find_python(self.stack.lock):
            yield Diagnosis("venv", "ok", f"{python} has the locked packages")
        else:
            detail = f"not built yet; {cache_folder()} has {byte_size(free_disk(cache_folder()))} free"
            hint = f"The first venv run builds it, in up to {byte_size(RUNTIME_BYTES)}. SCOREWRIGHT_CACHE moves it."
            yield Diagnosis("venv", "note", detail, hint)
        for stack in (each for each in STACKS.values() if each != self.stack):
            if python := find_python(stack.lock):
                yield Diagnosis(f"venv{stack.venv_suffix}", "ok", f"{python} has the {stack.name} stack")
            else:
                hint = f"The first venv run on {stack.name} builds it."
                yield Diagnosis(f"venv{stack.venv_suffix}", "note", "not built yet", hint)

    def preview(self, has_network: bool) -> str:
        return f"venv, {find_python(self.stack.lock) or 'which the first run builds'}"

    def build(self, source: StagedSource, gpus: GpuHost | None, reporter: Reporter) -> None:
        self.python, self.source = self._interpreter(reporter), source
        self.gpu_isolation = "environment" if gpus else None

    def _interpreter(self, reporter: Reporter) -> Path:
        return ensure_python(self.stack.lock, reporter)

    def known_software(self) -> InstalledSoftware | None:
        """`build` chose this interpreter because it has the locked packages, which every stage checks again."""
        return InstalledSoftware.of_this_python(self.stack.lock) if self.python == Path(sys.executable) else None

    def describe(self) -> dict[str, Any]:
        environment = "current" if self.python == Path(sys.executable) else "built"
        # Under Compose the whole harness is inside the image, and this is the image's interpreter.
        base_image = os.environ.get("SCOREWRIGHT_COMPOSE_BASE")
        return {
            "environment": "compose" if base_image else environment,
            "base_image": base_image,
            "gpu_isolation": self.gpu_isolation,
        }

    @contextmanager
    def start(self, launch: Launch) -> Iterator[Wait]:
        with tempfile.TemporaryDirectory(prefix="scorewright-") as scratch, launch.run.log.open("ab") as log:
            home, root = Path(scratch), launch.run.root.resolve()
            for name, path in launch.inputs.items():
                (home / "inputs" / name).parent.mkdir(parents=True, exist_ok=True)
                (home / "inputs" / name).symlink_to(_link_target(path, root))
            # Through a link, because PYTHONPATH cannot hold a path with a colon in it.
            (home / "source").symlink_to(_link_target(self.source.folder, root))
            environment = {name: os.environ[name] for name in HOST_SETTINGS if name in os.environ}
            environment |= launch.environment(home, home / "source")
            environment |= {"TMPDIR": scratch, "PYTHONUSERBASE": site.getuserbase()}
            process = subprocess.Popen(
                [self.python, *launch.arguments(root, home / "inputs", home / "source", self.stack)],
                env=environment,
                cwd=root,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=launch.lock_descriptors,  # the GPUs stay reserved even if the supervisor is killed
            )

            def wait(seconds: float) -> int | None:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(seconds)
                return process.returncode

            try:
                yield wait
            finally:
                _kill_with_children(process)


class UnpinnedRuntime(VenvRuntime):
    """For --allow-unpinned: this interpreter, whatever packages it has."""

    def preview(self, has_network: bool) -> str:
        return f"venv, {sys.executable}, with whatever packages it has"

    def _interpreter(self, reporter: Reporter) -> Path:
        return Path(sys.executable)

    def known_software(self) -> None:
        """No lock holds the packages, and the trainer does not inherit the PYTHONPATH that may have put some here."""


def _link_target(path: Path, root: Path) -> Path:
    """Returns the symlink target for an input.

    A path inside the run folder goes through the trainer's working directory, so it survives a rename of the folder.
    """
    real = path.resolve()
    return Path("/proc/self/cwd") / real.relative_to(root) if real.is_relative_to(root) else real


def _kill_with_children(process: "subprocess.Popen[bytes]") -> None:
    if process.poll() is None:
        ranks = psutil.Process(process.pid).children(recursive=True)
        process.kill()
        process.wait()
        for rank in ranks:
            with suppress(psutil.NoSuchProcess):
                rank.kill()
        psutil.wait_procs(ranks, timeout=2)
