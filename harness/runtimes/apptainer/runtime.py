"""The runtime that runs each stage in an Apptainer container, for clusters that do not allow Docker.

Reference: environment > Runtimes > Apptainer

It needs Apptainer 1.1 or later on the `PATH`, and neither root nor Docker. A host that forbids user or network
namespaces is refused before anything is built.

It uses `--nvccli` if `nvidia-container-cli` is on the `PATH`, the image is not unpacked, and a trial container can load
the driver's library that way. Otherwise it uses `--nv`. With `--nvccli`, the root has a writable layer in memory, which
is discarded.
"""

import csv
import io
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any, Literal

from core.base.errors import BadInput, NoResources, RunFailed, ScorewrightError
from harness.host.machine import free_disk
from harness.host.paths import DEFAULT_STACK, RESOURCES, Stack
from harness.host.source import StagedSource
from harness.report.reporter import Reporter
from harness.report.terminal import byte_size
from harness.runtimes.apptainer.base_image import chosen_base, images_folder, remembered_sha256
from harness.runtimes.apptainer.image import BUILD_BYTES, checked_sif, ensure_sif, ensure_unpacked, find_sif
from harness.runtimes.apptainer.program import host_fault, installed_version, last_lines, running
from harness.runtimes.base import (
    READY_IMAGE,
    Diagnosis,
    GpuHost,
    ImageRuntime,
    RuntimeUnavailable,
    Wait,
    base_image,
    is_path,
    ready_image,
)
from harness.runtimes.launch import INFINIBAND, INPUTS, RUN, SOURCE, Bind, Launch, binds_of

GpuFlag = Literal["--no-nv", "--nv", "--nvccli"]
HOST_SETTINGS = ("PATH", "LD_LIBRARY_PATH", "HOME", "USER", "XDG_RUNTIME_DIR")
"""All that Apptainer itself inherits. Its own variables add mounts, and it passes proxy passwords into a container."""
PATH = "/opt/venv/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
TMP, HOSTS = Path("/tmp"), Path("/etc/hosts")


@dataclass(frozen=True)
class Container:
    """Runs Python read-only, unprivileged, and with none of the host's settings."""

    image: Path
    """A SIF file, or the folder that it was unpacked into."""
    stack: Stack = DEFAULT_STACK
    gpu_flag: GpuFlag = "--no-nv"
    uses_underlay: bool = False
    """Whether mount points are made by binds. An overlay on Lustre or GPFS would need a FUSE helper."""

    @contextmanager
    def start(self, launch: Launch, source: Path) -> Iterator[Wait]:
        binds = binds_of(launch, source)
        if launch.gpu_uuids and launch.needs_network and INFINIBAND.is_dir():
            binds.append(Bind(INFINIBAND, INFINIBAND, is_writable=True))
        arguments = launch.arguments(RUN, INPUTS, SOURCE, self.stack)
        with launch.run.log.open("ab") as log, self._python(arguments, binds, log, launch) as process:

            def wait(seconds: float) -> int | None:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(seconds)
                return process.returncode

            yield wait

    def failure(self) -> str | None:
        """Starts Python in the container, and returns the output if that fails. It opens no GPU."""
        program = "pass" if self.gpu_flag == "--no-nv" else "import ctypes; ctypes.CDLL('libcuda.so.1')"
        with tempfile.TemporaryFile() as output:
            with self._python(["-c", program], [], output, None) as process:
                exit_code = process.wait()
            output.seek(0)
            return (output.read().decode(errors="replace") or f"exit code {exit_code}") if exit_code else None

    @contextmanager
    def _python(
        self, arguments: Sequence[str], binds: list[Bind], output: IO[bytes], launch: Launch | None
    ) -> Iterator["subprocess.Popen[bytes]"]:
        """`launch` is None for a trial."""
        has_network = bool(launch and (launch.needs_network or launch.published))
        gpu_flag = "--no-nv" if launch and not launch.gpu_uuids else self.gpu_flag
        # A cluster's nodes are often named only in /etc/hosts.
        binds = [*binds, *([Bind(HOSTS.resolve(), HOSTS)] if HOSTS.exists() else [])]
        with tempfile.TemporaryDirectory(prefix="scorewright-", ignore_cleanup_errors=True) as scratch:
            options = [
                *("--containall", "--no-eval", "--no-privs", "--no-mount", "hostfs,bind-paths,cwd,home"),
                *("--home", str(TMP), "--pwd", str(TMP)),
                *("--workdir", scratch),  # otherwise /tmp holds 64 MiB
                *([] if has_network else ["--net", "--network", "none"]),
                *(["--underlay"] if self.uses_underlay else []),
                gpu_flag,
                *(["--userns"] if gpu_flag == "--nvccli" and os.getuid() else []),  # setuid mode refuses --nvccli
                *(word for bind in binds for word in ("--mount", _mount_option(bind))),
            ]
            with running(
                ["--quiet", "exec", *options, self.image, self.stack.python_in_image, *arguments],
                _environment(launch),
                Path(scratch),
                output,
                ends_with_parent=launch is None,  # a trainer notices by itself, and saves a checkpoint first
                held=launch.lock_descriptors if launch else (),
            ) as process:
                yield process


def _environment(launch: Launch | None) -> dict[str, str]:
    inside = (launch.environment(TMP, SOURCE) if launch else {}) | {"PATH": PATH}
    inside.pop("HOME", None)  # Apptainer takes it only from --home
    environment = {name: os.environ[name] for name in HOST_SETTINGS if name in os.environ}
    if launch and launch.gpu_uuids:  # also for --nv, which apptainer.conf can turn into --nvccli
        environment["NVIDIA_VISIBLE_DEVICES"] = ",".join(launch.gpu_uuids)
    return environment | {f"APPTAINERENV_{name}": value for name, value in inside.items()}


def _mount_option(bind: Bind) -> str:
    """Returns a value for --mount, which is a line of CSV. --bind cannot take a path with a colon or a comma."""
    line = io.StringIO()
    fields = ["type=bind", f"src={bind.source}", f"dst={bind.target}", *([] if bind.is_writable else ["ro"])]
    csv.writer(line).writerow(fields)
    return line.getvalue().removesuffix("\r\n")


def check_host() -> None:
    """Refuses a host that cannot make the namespaces. An empty folder is enough to get that far."""
    with tempfile.TemporaryDirectory(prefix="scorewright-") as empty:
        if fault := host_fault(Container(Path(empty)).failure() or ""):
            raise fault


def working_container(image: Path, stack: Stack, needs_gpus: bool, reporter: Reporter) -> Container:
    """Returns the best way to run the image that works here. It finds that out by trying, before any GPU is held."""
    container = Container(image, stack, uses_underlay=image.is_dir())
    if (failure := container.failure()) and container.uses_underlay:  # apptainer.conf may forbid it
        container = Container(image, stack)
        failure = container.failure()
    if failure:
        other = "set SCOREWRIGHT_UNPACK=0" if image.is_dir() else "use --runtime venv"
        raise host_fault(failure) or RunFailed(
            f"Apptainer cannot start Python in the image.\n{last_lines(failure)}",
            f"If {image} is damaged or has no {stack.name} stack, delete or replace it. Or {other}.",
            cause="no_python_in_image",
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
            cause="no_driver_libraries",
        )
    return plain


class ApptainerRuntime(ImageRuntime):
    name = "apptainer"
    image_file = "image.sif"
    _base_name: str | None = None
    _sha256: str
    _source: StagedSource
    _container: Container

    def check_available(self, gpus: GpuHost | None, is_automatic: bool) -> None:
        installed_version()
        check_host()
        must_unpack()
        _ready_sif()

    def examine(self, gpus: GpuHost | None) -> Iterator[Diagnosis]:
        # `auto` never chooses this runtime, so nothing here is a problem for the host as a whole.
        try:
            detail = f"Apptainer {installed_version()}"
            check_host()
            detail += "; it runs an unpacked copy of the image" if must_unpack() else ""
        except ScorewrightError as error:
            yield Diagnosis("apptainer", "note", error.problem, error.hint)
            yield Diagnosis("sif", "note", "not checked, as Apptainer cannot be used")
            return
        if gpus and may_isolate_gpus(must_unpack()):
            detail += "; a run tries --nvccli, to isolate its GPUs"
        elif gpus:
            detail += "; only CUDA_VISIBLE_DEVICES hides the GPUs that a run has not reserved"
        yield Diagnosis("apptainer", "ok", detail)
        yield self._examine_image()

    def _examine_image(self) -> Diagnosis:
        try:
            if image := self._existing_image():
                return Diagnosis("sif", "ok", str(image))
        except ScorewrightError as error:
            return Diagnosis("sif", "note", error.problem, error.hint)
        detail = f"not built yet; {images_folder()} has {byte_size(free_disk(images_folder()))} free"
        hint = f"`scorewright image --runtime apptainer` or the first such run builds it, in {byte_size(BUILD_BYTES)}."
        return Diagnosis("sif", "note", detail, hint)

    def preview(self, has_network: bool) -> str:
        image = self._existing_image() or f"an image to be built on {base_image().partition('@')[0]}"
        form = "unpacked, read-only" if must_unpack() else "read-only"
        return f"apptainer, {image}; {form}, as your user, with {'the host' if has_network else 'no'} network"

    def _existing_image(self) -> Path | None:
        return _ready_sif() or find_sif(chosen_base(), RESOURCES)

    def build(self, source: StagedSource, gpus: GpuHost | None, reporter: Reporter) -> None:
        if (image := _ready_sif()) is None:
            base = chosen_base()
            image, self._base_name = ensure_sif(base, source, reporter), base.name
        self.image, self._sha256, self._source = str(image), remembered_sha256(image), source
        root = ensure_unpacked(image, reporter) if must_unpack() else image
        self._container = working_container(root, self.stack, gpus is not None, reporter)
        if gpus:
            self.gpu_isolation = "devices" if self._container.gpu_flag == "--nvccli" else "environment"

    def describe(self) -> dict[str, Any]:
        return {
            "engine": installed_version(),
            "base_image": self._base_name,
            "gpu_isolation": self.gpu_isolation,
            "image": {"id": f"sha256:{self._sha256}"},
            "unpacked": self._container.image.is_dir(),
        }

    def start(self, launch: Launch) -> AbstractContextManager[Wait]:
        return self._container.start(launch, self._source.folder)

    def has_image(self) -> bool:
        return self._existing_image() is not None

    def image_bytes(self) -> int:
        return Path(self.image).stat().st_size

    def save_image(self, path: Path) -> None:
        shutil.copyfile(self.image, path)

    def load_image(self, path: Path) -> dict[str, str]:
        return {READY_IMAGE: str(checked_sif(path))}


def must_unpack() -> bool:
    """Whether to run an unpacked copy of the image.

    For an ordinary user, a FUSE helper serves the SIF file. Slurm's SIGTERM goes to every process of a job, so it
    would end that helper, and take the trainer's files away just as it starts to save a checkpoint.

    Reference: environment > Variables > SCOREWRIGHT_UNPACK

    Whether Apptainer runs an unpacked copy of the image. For an ordinary user, Apptainer reads a SIF file through a
    FUSE helper process. Slurm sends SIGTERM to every process of a job, which would end that helper just as the trainer
    starts to save its checkpoint. So in a Slurm job, and on a host where you cannot open `/dev/fuse`, the image is
    unpacked once into the cache and run from there. The copy takes about 9 GB in 100,000 files and links, and is not
    hashed again at later launches.

    `1` always unpacks, which suits other schedulers that signal a whole job. `0` never does. In that case, stop a job
    with `scorewright stop` and not with a signal.
    """
    if chosen := os.environ.get("SCOREWRIGHT_UNPACK"):
        if chosen not in ("0", "1"):
            raise BadInput(f"SCOREWRIGHT_UNPACK is {chosen!r}.", "Set it to 1 or 0, or unset it.", cause="bad_variable")
        return chosen == "1"
    return os.getuid() != 0 and ("SLURM_JOB_ID" in os.environ or not os.access("/dev/fuse", os.R_OK | os.W_OK))


def _ready_sif() -> Path | None:
    if (name := ready_image()) and not is_path(name):
        raise RuntimeUnavailable(
            f"{READY_IMAGE} names a Docker image, and Apptainer needs a .sif file.",
            f"Use --runtime docker, or unset {READY_IMAGE}.",
            cause="image_of_other_runtime",
        )
    return checked_sif(Path(name)) if name else None
