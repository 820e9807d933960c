"""Finds the `apptainer` program, and runs it so that none of its processes is left behind."""

import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from harness.runtimes.apptainer import keeper
from harness.runtimes.base import RuntimeUnavailable

OLDEST_VERSION = (1, 1)
"""The first that needs no setuid helper, and has every flag used here."""
INSTALL = "Load your cluster's module for it, or install it, for example from conda-forge. Or use --runtime venv."
HOST_FAULTS = (
    (
        r"(create|disabled?|allowed?) .*user namespace|user namespace.* (disabled|not allowed)|write info to setgroups",
        "this host does not let you create user namespaces, which Apptainer needs.",
        "Ask its administrator to allow them (user.max_user_namespaces, or an AppArmor profile on Ubuntu), "
        "or to install apptainer-suid.",
    ),
    (
        r"create network namespace|network requires root",
        "this host does not let you create a network namespace, so Apptainer cannot cut off the network.",
        "Ask its administrator to raise user.max_net_namespaces, or to install apptainer-suid.",
    ),
    (
        r"/dev/fuse|fuse: device not found|squashfuse\w* not found",
        "Apptainer cannot mount the image, because FUSE is not available to you.",
        "Set SCOREWRIGHT_UNPACK=1 to run an unpacked copy, or ask for access to /dev/fuse.",
    ),
    (
        r"Requesting capability set",
        "Apptainer needs all of root's capabilities to build or unpack an image as root, and root lacks some here.",
        "Run this as an ordinary user.",
    ),
    (
        r"user bind control is disabled",
        "this host's apptainer.conf does not let you mount files into a container.",
        "Ask its administrator to set `user bind control = yes`.",
    ),
)


def find_program() -> str:
    if program := shutil.which("apptainer"):
        return str(Path(program).absolute())
    raise RuntimeUnavailable("Apptainer is not on the PATH.", INSTALL, cause="no_apptainer")


def installed_version() -> str:
    """Returns Apptainer's version, or refuses one that is too old."""
    try:
        said = subprocess.run([find_program(), "--nocolor", "--version"], capture_output=True, text=True, check=False)
    except OSError as error:
        raise RuntimeUnavailable(
            f"Apptainer cannot be run: {error.strerror}.", INSTALL, cause="apptainer_does_not_run"
        ) from error
    if not (found := re.search(r"version ((\d+)\.(\d+)\S*)", said.stdout)):
        raise RuntimeUnavailable(
            "`apptainer --version` gives no version.",
            f"{said.stderr.strip()}\n{INSTALL}".strip(),
            cause="no_apptainer_version",
        )
    if (int(found[2]), int(found[3])) < OLDEST_VERSION:
        oldest = ".".join(map(str, OLDEST_VERSION))
        raise RuntimeUnavailable(
            f"Apptainer {found[1]} is too old: {oldest} or later is needed.", INSTALL, cause="apptainer_too_old"
        )
    return found[1]


@contextmanager
def running(
    arguments: Sequence[str | Path],
    environment: dict[str, str],
    scratch: Path,
    output: IO[bytes],
    *,
    ends_with_parent: bool = True,
    held: tuple[int, ...] = (),
    passed: tuple[int, ...] = (),
) -> Iterator["subprocess.Popen[bytes]"]:
    """Runs Apptainer in `scratch`. The `held` descriptors stay open while it lives, and it inherits the `passed`."""
    request = {"scratch": str(scratch), "parent": os.getpid(), "ends_with_parent": ends_with_parent, "passed": passed}
    process = subprocess.Popen(
        [sys.executable, "-I", "-S", keeper.__file__, json.dumps(request), find_program(), "--nocolor", *arguments],
        env=environment,
        cwd=scratch,
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        pass_fds=held + passed,
        start_new_session=True,  # this also keeps a terminal's Ctrl-C from the helper that serves the image
    )
    try:
        yield process
    finally:
        keeper.end_session(process.pid)
        process.wait()


def host_fault(output: str) -> RuntimeUnavailable | None:
    """Recognizes a host that cannot run Apptainer. Only Apptainer's output tells one such fault from another."""
    for pattern, problem, hint in HOST_FAULTS:
        if found := re.search(rf"^.*({pattern}).*$", output, re.IGNORECASE | re.MULTILINE):
            return RuntimeUnavailable(
                problem,
                f"Apptainer says: {found[0].strip()}\n{hint} Or use --runtime venv.",
                cause="apptainer_cannot_start",
            )
    return None


def last_lines(output: str) -> str:
    """Returns the end of the output, without the general advice that would push the cause out of view."""
    lines = [line.rstrip()[-300:] for line in output.splitlines() if line.strip() and not line.startswith("INFO:")]
    return "\n".join(lines[-12:])
