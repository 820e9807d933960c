"""Picks a runtime, and builds it on first use."""

import os
import sys
from pathlib import Path

from docker import DockerClient

from harness.console.reporter import Reporter
from harness.gpus.probe import probe
from harness.host.source import StagedSource, digest_of, source_files
from harness.launch.options import RuntimeChoice
from harness.runtimes.base import Runtime
from harness.runtimes.docker.container import DockerRuntime
from harness.runtimes.docker.cuda_base import driver_refusal
from harness.runtimes.docker.engine import USE_VENV, DockerUnavailable, connect, shows_toolkit
from harness.runtimes.docker.image import base_image, ensure_image, find_image, image_tag
from harness.runtimes.venv import VenvRuntime, ensure_python, find_python

UNDER_SLURM = "this is a Slurm job, and a container would escape its limits."


def open_runtime(
    choice: RuntimeChoice, source: StagedSource, allow_unpinned: bool, reporter: Reporter, needs_gpus: bool = False
) -> tuple[Runtime, str | None]:
    """The runtime, and why it is not docker if `auto` fell back."""
    if allow_unpinned:
        return VenvRuntime(Path(sys.executable), source), None
    reason = None
    if _is_slurms(choice):
        reason = UNDER_SLURM
    elif choice != "venv":
        try:
            client = _connect_for(needs_gpus)
            if needs_gpus and not shows_toolkit(client):  # said now, and not after hours in the queue
                reporter.note(
                    f"warning: no NVIDIA Container Toolkit was found. Install it before the launch. {USE_VENV}"
                )
            return DockerRuntime(client, ensure_image(client, source, reporter)), None
        except DockerUnavailable as error:
            if choice == "docker":
                raise
            reason = error.problem
    if reason:
        reporter.note(f"Using the venv runtime: {reason}")
    return VenvRuntime(ensure_python(reporter), source), reason


def foresee_runtime(choice: RuntimeChoice, allow_unpinned: bool, has_network: bool, needs_gpus: bool) -> str:
    """What `open_runtime` would give, in words, with nothing built or pulled."""
    if allow_unpinned:
        return f"venv, {sys.executable}, with whatever packages it has"
    venv = f"venv, {find_python() or 'which the first run builds'}"
    if choice == "venv" or _is_slurms(choice):
        return venv if choice == "venv" else f"{venv}, because {UNDER_SLURM}"
    try:
        client = _connect_for(needs_gpus)
    except DockerUnavailable as error:
        return f"not now: {error.problem}" if choice == "docker" else f"{venv}, because {error.problem}"
    tag = image_tag(client, digest_of(source_files()))
    image = tag if tag and find_image(client, tag) else f"an image to be built on {base_image().partition('@')[0]}"
    return f"docker, {image}; read-only, as you, with {'the host' if has_network else 'no'} network"


def _connect_for(needs_gpus: bool) -> DockerClient:
    if needs_gpus and (refusal := driver_refusal(probe())):
        raise refusal
    return connect()


def _is_slurms(choice: RuntimeChoice) -> bool:
    return choice == "auto" and "SLURM_JOB_ID" in os.environ
