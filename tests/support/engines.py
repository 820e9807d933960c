"""Engines for the tests: the host's Docker and Apptainer, and a Docker with a stand-in for NVIDIA's hook."""

import io
import os
import shutil
import subprocess
import tarfile
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from harness.runtimes.apptainer.program import installed_version
from harness.runtimes.apptainer.runtime import check_host
from harness.runtimes.base import RuntimeUnavailable
from harness.runtimes.docker.image import connect
from tests.support.command import USERS_ENVIRONMENT, wait_until

HOOK = """#!/usr/bin/env python3
import json, pathlib, sys
bundle = pathlib.Path(json.load(sys.stdin)["bundle"])
variables = json.loads((bundle / "config.json").read_text())["process"]["env"]
asked = [each.split("=")[1] for each in variables if each.startswith("NVIDIA_VISIBLE_DEVICES=")]
pathlib.Path(__file__).with_name("seen").write_text(asked[-1])
"""


def engine_at(address):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DOCKER_HOST", address or "")
        return connect()


def hosts_engine():
    try:
        return engine_at(USERS_ENVIRONMENT.get("DOCKER_HOST"))
    except RuntimeUnavailable as error:
        pytest.skip(f"needs Docker: {error.problem}")


def needs_apptainer():
    try:
        installed_version()
        check_host()
    except RuntimeUnavailable as error:
        pytest.skip(f"needs Apptainer: {error.problem}")


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def report_of(launch):
    """What the probe program wrote to the log."""
    return dict(line.split("=", 1) for line in launch.run.log.read_text().splitlines() if "=" in line)


@contextmanager
def image_of(client, program):
    """An image that holds one static program, as `python`."""
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        tar.add(program.parent, "bin", recursive=False, filter=lambda entry: entry.replace(mode=0o755))
        tar.add(program, "bin/python")
    tag = f"probe-{os.getpid()}"
    client.api.import_image_from_data(
        archive.getvalue(), "scorewright-test", tag, changes=["ENV NVIDIA_VISIBLE_DEVICES=void"]
    )
    try:
        yield f"scorewright-test:{tag}"
    finally:
        client.images.remove(f"scorewright-test:{tag}", force=True)


@contextmanager
def own_engine(with_hook):
    """Yields its address, and the file in which the hook notes the GPUs that it was asked for."""
    if os.getuid() != 0 or shutil.which("dockerd") is None:
        pytest.skip("needs root and dockerd, to start an engine of its own")
    if shutil.which("nvidia-container-runtime-hook"):
        pytest.skip("the real NVIDIA toolkit is installed here")
    folder = Path(tempfile.mkdtemp(prefix="engine-", dir="/tmp"))  # a socket's path must be short
    namespace = folder.name.replace("_", "0")  # containerd refuses an underscore in some places
    if with_hook:
        (folder / "nvidia-container-runtime-hook").write_text(HOOK)
        (folder / "nvidia-container-runtime-hook").chmod(0o755)
    (folder / "daemon.json").write_text("{}")
    address = f"unix://{folder}/sock"
    options = {
        "host": address,
        "data-root": folder / "data",
        "exec-root": folder / "exec",
        "pidfile": folder / "pid",
        "config-file": folder / "daemon.json",
        "containerd-namespace": namespace,
        "containerd-plugins-namespace": f"{namespace}-plugins",
        "storage-driver": "vfs",
        "bridge": "none",
        "iptables": "false",
        "ip-forward": "false",
        "ip-masq": "false",
    }
    # In a network namespace of its own, because dockerd with no bridge deletes any docker0 that it finds.
    command = ["unshare", "--net", "dockerd", *(f"--{name}={value}" for name, value in options.items())]
    with (folder / "log").open("w") as log:
        daemon = subprocess.Popen(command, stdout=log, stderr=log, env={"PATH": f"{folder}:{os.environ['PATH']}"})
    try:
        wait_until(lambda: daemon.poll() is not None or "API listen" in (folder / "log").read_text())
        if daemon.poll() is not None:
            pytest.skip(f"an engine cannot be started here: {(folder / 'log').read_text()[-200:]}")
        yield address, folder / "seen"
    finally:
        daemon.terminate()
        daemon.wait(60)
        subprocess.run(["umount", folder / "exec" / "netns" / "default"], capture_output=True)
        shutil.rmtree(folder, ignore_errors=True)
