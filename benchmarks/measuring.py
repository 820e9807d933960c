"""Runs one side of a comparison in a process of its own, under the same settings as every other."""

import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from uv import find_uv_bin

from core.recipe.schema import ComputeSection
from harness.host.paths import STACKS
from harness.launch.gpus import GpuRequirements, reserve
from harness.report.reporter import EventReporter
from trainer.runtime.process import rank_environment

ROOT = Path(__file__).parent.parent
RELEASED = "b4bd1a7"
Row = dict[str, Any]
Figures = dict[str, Any]
OnStart = Callable[[int], object]
"""Is told the id of the process that was started."""
SIDE_PROGRESS = "progress"
COMMAND = [sys.executable, "-m", "harness"]
PYTHON_5 = Path(sys.prefix + STACKS["transformers-5"].venv_suffix, "bin", "python")
# Its own peak from /proc, because getrusage starts from that of the process that forked it. gVisor's has none.
MEASURED = """
import re, resource, sys
from harness.cli.main import main
try:
    main()
finally:
    found = re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())
    own = found[1] if found else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(own, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=sys.stderr)
"""


@dataclass(frozen=True)
class Settings:
    scratch: Path
    data: Path
    rounds: int
    updates: int
    """Timed, in each round."""
    precision: str
    threads: int
    gpu: str | None
    allow_unpinned: bool = False
    against: tuple[str, ...] = ()
    """The sides to time, if not all."""
    cpu_ranks: int = 1

    def chosen(self, sides: Collection[str]) -> list[str]:
        if unknown := set(self.against) - set(sides):
            raise SystemExit(f"There is no side {min(unknown)} here, only {', '.join(sides)}.")
        return [side for side in sides if not self.against or side in self.against]

    @property
    def device_options(self) -> list[str]:
        runtime = ["--allow-unpinned"] if self.allow_unpinned else ["--runtime", "venv"]
        return [*runtime, *(["--gpu-ids", self.gpu, "--wait"] if self.gpu else ["--cpu-ranks", str(self.cpu_ranks)])]


@dataclass(frozen=True)
class Finished:
    seconds: float
    peak_bytes: int
    """Of the largest of its processes."""
    own_peak_bytes: int
    lines: list[tuple[float, str]]
    """Its stderr, with the time of each line."""


@contextmanager
def running(
    command: Sequence[str | Path], folder: Path, on_start: OnStart | None, environment: Mapping[str, str] | None = None
) -> Iterator[subprocess.Popen[str]]:
    """Ends the process if the benchmark is interrupted, since a signal may have reached the benchmark alone."""
    with subprocess.Popen(
        command, cwd=folder, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            if on_start:
                on_start(process.pid)
            yield process
        except BaseException:
            process.terminate()
            raise


def scorewright(*arguments: object, exit_code: int = 0, root: Path = ROOT, on_start: OnStart | None = None) -> Finished:
    started = time.perf_counter()
    command = [sys.executable, "-c", MEASURED, *map(str, arguments)]
    with running(command, root, on_start) as process:
        lines = [(time.perf_counter(), line) for line in process.stderr or ()]
    if process.returncode != exit_code:
        raise SystemExit(f"{arguments} did not exit with {exit_code}:\n{''.join(line for _, line in lines)}")
    own, children = (1024 * int(each) for each in lines.pop()[1].split())
    return Finished(time.perf_counter() - started, max(own, children), own, lines)


def run_side(
    settings: Settings,
    module: str,
    task: Mapping[str, Any],
    python: str | Path = sys.executable,
    on_start: OnStart | None = None,
) -> Figures:
    """The module reads the task as JSON from its argument, and writes its figures to the task's `out`."""
    out = settings.scratch / "figures.json"
    compute = ComputeSection(gpus=int(bool(settings.gpu)), threads=settings.threads)
    environment = os.environ | rank_environment(compute) | {"CUDA_VISIBLE_DEVICES": settings.gpu or ""}
    if is_baseline := module in ("baseline", "peer", "peer_grpo", "plain_grpo", "matrix_rate"):
        environment.pop("GOMP_SPINCOUNT", None)  # it is for our attention's threads, which these do not have
    task = {**task, "out": str(out), "precision": settings.precision, "threads": settings.threads}
    task |= {"device": "cuda" if settings.gpu else "cpu", "progress": settings.scratch / SIDE_PROGRESS}
    task |= {"is_baseline": is_baseline}
    wanted = GpuRequirements(int(bool(settings.gpu)), (settings.gpu,) if settings.gpu else ())
    with reserve(wanted, True, EventReporter(settings.scratch / "events")):
        command = [python, "-m", f"benchmarks.sides.{module}", json.dumps(task, default=str)]
        with running(command, ROOT, on_start, environment) as process:
            errors = process.communicate()[1]
    if process.returncode:
        raise SystemExit(f"{module} failed with {process.returncode}:\n{errors[-3000:]}")
    return dict(json.loads(out.read_text()))


def describe(name: str, runs: Sequence[Figures], seconds: Sequence[float]) -> str:
    version = f" {runs[0]['version']}" if "version" in runs[0] else ""
    return (
        f"{name}{version}: {sum(seconds) / len(seconds):.2f} s for each of {len(seconds)} updates, "
        f"peak {max(run['peak_bytes'] for run in runs) / 1e9:.2f} GB"
    )


def released_source(settings: Settings) -> Path:
    """Returns a checkout of the last release, which runs on the same packages."""
    if not (folder := settings.scratch / RELEASED).exists():
        subprocess.run(["git", "archive", "--output", f"{folder}.zip", RELEASED], cwd=ROOT, check=True)
        shutil.unpack_archive(f"{folder}.zip", folder)
    return folder


def trl_python() -> Path:
    """The newest TRL, on our own version of torch."""
    folder = ROOT / ".cache" / "trl"
    if not (folder / "ready").exists():
        uv = [find_uv_bin(), "-q"]
        subprocess.run([*uv, "venv", "--clear", "--no-project", "--python", sys.executable, folder], check=True)
        subprocess.run(
            [*uv, "pip", "install", "--compile-bytecode", "--python", folder, "trl", "torch==2.10.0"], check=True
        )
        (folder / "ready").touch()
    return folder / "bin" / "python"


def has_data(settings: Settings, name: str) -> bool:
    if not (settings.data / name).is_dir():
        print(f"Skipped: there is no {name} in --data.")
    return (settings.data / name).is_dir()


def write_lines(path: Path, rows: Iterable[Row]) -> Path:
    with path.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return path


def read_lines(path: Path) -> list[Row]:
    with path.open() as file:
        return [json.loads(line) for line in file]
