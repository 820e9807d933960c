"""Picks a runtime, and builds it on first use."""

import os
import sys
from pathlib import Path

from harness.reporting import Reporter
from harness.runtimes.container import DockerRuntime
from harness.runtimes.engine import DockerUnavailable, connect
from harness.runtimes.image import ensure_image
from harness.runtimes.interface import Runtime, RuntimeChoice
from harness.runtimes.venv import VenvRuntime, ensure_python
from harness.source import StagedSource


def open_runtime(
    choice: RuntimeChoice, source: StagedSource, allow_unpinned: bool, reporter: Reporter
) -> tuple[Runtime, str | None]:
    """The runtime, and why it is not docker if `auto` fell back."""
    if allow_unpinned:
        return VenvRuntime(Path(sys.executable), source), None
    reason = None
    if choice == "auto" and "SLURM_JOB_ID" in os.environ:
        reason = "this is a Slurm job, and a container would escape its limits."
    elif choice != "venv":
        try:
            client = connect()
            return DockerRuntime(client, ensure_image(client, source, reporter)), None
        except DockerUnavailable as error:
            if choice == "docker":
                raise
            reason = error.problem
    if reason:
        reporter.note(f"Using the venv runtime: {reason}")
    return VenvRuntime(ensure_python(reporter), source), reason
