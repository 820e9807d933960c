"""The venv runtime."""

import os
import shutil
import site
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
from filelock import FileLock
from uv import find_uv_bin

from core.base.errors import RunFailed
from core.base.hashing import sha256_of_file
from core.base.package_versions import differences
from harness.console.reporter import Reporter
from harness.host.paths import PINS, RUNTIME_LOCK, cache_folder
from harness.host.source import StagedSource
from harness.runtimes.base import Launch, Wait

# Where the system keeps its programs and the NVIDIA driver's libraries.
HOST_SETTINGS = ("PATH", "LD_LIBRARY_PATH")


@dataclass(frozen=True)
class VenvRuntime:
    python: Path
    source: StagedSource

    def describe(self) -> dict[str, Any]:
        environment = "current" if self.python == Path(sys.executable) else "built"
        # Under Compose the whole harness is inside the image, and this is the image's interpreter.
        base_image = os.environ.get("SCOREWRIGHT_COMPOSE_BASE")
        return {"name": "venv", "environment": "compose" if base_image else environment, "base_image": base_image}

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
                [self.python, *launch.arguments(root, home / "inputs", home / "source")],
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


def _link_target(path: Path, root: Path) -> Path:
    """What lies in the run folder is reached through the trainer's working directory, which survives a rename."""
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


def built_environment() -> Path:
    python = f"py{sys.version_info.major}.{sys.version_info.minor}"
    return cache_folder() / "environments" / f"{python}-{sha256_of_file(RUNTIME_LOCK)[:16]}"


def find_python() -> Path | None:
    """An interpreter that has the locked packages, if there is one yet."""
    if not differences(RUNTIME_LOCK):
        return Path(sys.executable)
    python = built_environment() / "bin" / "python"
    return python if (built_environment() / "ready").exists() and python.exists() else None


def ensure_python(reporter: Reporter) -> Path:
    if python := find_python():
        return python
    folder = built_environment()
    folder.parent.mkdir(parents=True, exist_ok=True)
    reporter.stage(f"Installing the training stack into {folder} (once: 8 GB and some minutes)")
    python = folder / "bin" / "python"
    with FileLock(f"{folder}.lock"):
        if find_python() is None:
            shutil.rmtree(folder, ignore_errors=True)
            _uv("venv", "--no-project", "--python", sys.executable, folder)
            _uv(
                *("pip", "install", "--python", python, "--compile-bytecode", "--require-hashes"),
                *("--build-constraints", "build.txt", "--requirements", RUNTIME_LOCK.name),
            )
            (folder / "ready").touch()
    return python


def _uv(*arguments: str | Path) -> None:
    # From pins/, because uv splits a constraints path at its spaces.
    done = subprocess.run([find_uv_bin(), "--quiet", *arguments], cwd=PINS, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RunFailed(
            "\n".join(["the training stack could not be installed.", *done.stderr.strip().splitlines()[-12:]]),
            "It needs 8 GB (SCOREWRIGHT_CACHE names another folder), and a package index (UV_DEFAULT_INDEX).",
        )
