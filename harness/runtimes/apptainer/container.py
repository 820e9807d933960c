"""Runs one stage in a container that is read-only, unprivileged, and has none of the host's settings."""

import csv
import io
import os
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Literal

from harness.host.stacks import DEFAULT_STACK, Stack
from harness.runtimes.apptainer.program import running
from harness.runtimes.base import Wait
from harness.runtimes.launch import Launch
from harness.runtimes.mounts import INFINIBAND, INPUTS, RUN, SOURCE, Bind, binds_of

GpuFlag = Literal["--no-nv", "--nv", "--nvccli"]
HOST_SETTINGS = ("PATH", "LD_LIBRARY_PATH", "HOME", "USER", "XDG_RUNTIME_DIR")
"""All that Apptainer itself inherits. Its own variables add mounts, and it passes proxy passwords into a container."""
PATH = "/opt/venv/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
TMP, HOSTS = Path("/tmp"), Path("/etc/hosts")


@dataclass(frozen=True)
class Container:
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
