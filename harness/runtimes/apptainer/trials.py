"""Finds out what this host's Apptainer can do by trying it, before any GPU is held."""

import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

from core.base.errors import NoResources, RunFailed
from harness.console.reporter import Reporter
from harness.host.stacks import Stack
from harness.runtimes.apptainer.container import Container
from harness.runtimes.apptainer.failures import host_fault, last_lines


def check_host() -> None:
    """Refuses a host that cannot make the namespaces. An empty folder is enough to get that far."""
    with tempfile.TemporaryDirectory(prefix="scorewright-") as empty:
        if fault := host_fault(Container(Path(empty)).failure() or ""):
            raise fault


def working_container(image: Path, stack: Stack, needs_gpus: bool, reporter: Reporter) -> Container:
    """Returns the best way to run the image that works here."""
    container = Container(image, stack, uses_underlay=image.is_dir())
    if (failure := container.failure()) and container.uses_underlay:  # apptainer.conf may forbid it
        container = Container(image, stack)
        failure = container.failure()
    if failure:
        other = "set SCOREWRIGHT_UNPACK=0" if image.is_dir() else "use --runtime venv"
        raise host_fault(failure) or RunFailed(
            f"Apptainer cannot start Python in the image.\n{last_lines(failure)}",
            f"If {image} is damaged or has no {stack.name} stack, delete or replace it. Or {other}.",
        )
    return _with_gpus(container, reporter) if needs_gpus else container


def may_isolate_gpus(is_unpacked: bool) -> bool:
    """--nvccli needs a writable overlay, which can bring back the FUSE helper that unpacking avoids."""
    return not is_unpacked and shutil.which("nvidia-container-cli") is not None


def _with_gpus(container: Container, reporter: Reporter) -> Container:
    if may_isolate_gpus(container.image.is_dir()):
        isolated = replace(container, gpu_flag="--nvccli")
        if not (failure := isolated.failure()):
            return isolated
        reason = last_lines(failure).rpartition("\n")[2]
        reporter.note(f"Only CUDA_VISIBLE_DEVICES will hide the other GPUs, because --nvccli fails here: {reason}")
    plain = replace(container, gpu_flag="--nv")
    if failure := plain.failure():
        raise NoResources(
            f"Apptainer cannot give a container the NVIDIA driver's libraries.\n{last_lines(failure)}",
            "`ldconfig -p` must list libcuda.so.1, and so must Apptainer's nvliblist.conf. Or use --runtime venv.",
        )
    return plain
