"""Runs one side of a comparison in a process of its own, under the same settings as every other."""

import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from core.recipe.schema import ComputeSection
from harness.console.reporter import EventReporter
from harness.gpus.reservation import reserve
from harness.gpus.selection import GpuRequirements

ROOT = Path(__file__).parent.parent
COMMAND = [sys.executable, "-m", "harness"]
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
    precision: str
    threads: int
    gpu: str | None
    allow_unpinned: bool = False

    @property
    def device_options(self):
        runtime = ["--allow-unpinned"] if self.allow_unpinned else ["--runtime", "venv"]
        return [*runtime, *(["--gpu-ids", self.gpu, "--wait"] if self.gpu else ["--cpu-ranks", "1"])]


@dataclass(frozen=True)
class Finished:
    seconds: float
    peak_bytes: int
    """Of the largest of its processes."""
    own_peak_bytes: int
    lines: list[tuple[float, str]]
    """Its stderr, with the time of each line."""


def scorewright(*arguments, exit_code=0, root=ROOT):
    started = time.perf_counter()
    command = [sys.executable, "-c", MEASURED, *map(str, arguments)]
    with subprocess.Popen(command, cwd=root, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        *lines, (_, peaks) = [(time.perf_counter(), line) for line in process.stderr]
    if process.returncode != exit_code:
        raise SystemExit(f"{arguments} did not exit with {exit_code}:\n{''.join(line for _, line in lines)}")
    own, children = (1024 * int(each) for each in peaks.split())
    return Finished(time.perf_counter() - started, max(own, children), own, lines)


def run_side(settings, module, task, python=sys.executable):
    """The module reads the task as JSON from its argument, and writes its figures to the task's `out`."""
    from trainer.runtime.determinism import rank_environment

    out = settings.scratch / "figures.json"
    compute = ComputeSection(gpus=int(bool(settings.gpu)), threads=settings.threads)
    environment = os.environ | rank_environment(compute) | {"CUDA_VISIBLE_DEVICES": settings.gpu or ""}
    task = task | {"out": str(out), "precision": settings.precision, "threads": settings.threads}
    task["device"] = "cuda" if settings.gpu else "cpu"
    wanted = GpuRequirements(compute.gpus, (settings.gpu,) if settings.gpu else ())
    with reserve(wanted, True, EventReporter(settings.scratch / "events")):
        command = [python, "-m", f"benchmarks.sides.{module}", json.dumps(task, default=str)]
        done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{module} failed with {done.returncode}:\n{done.stderr[-3000:]}")
    return json.loads(out.read_text())


def write_lines(path, rows):
    with path.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return path


def read_lines(path):
    with path.open() as file:
        return [json.loads(line) for line in file]
