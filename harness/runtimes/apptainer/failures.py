"""Turns what Apptainer prints when a host cannot run it into errors with a fitting hint."""

import re

from harness.runtimes.base import RuntimeUnavailable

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


def host_fault(output: str) -> RuntimeUnavailable | None:
    for pattern, problem, hint in HOST_FAULTS:
        if found := re.search(rf"^.*({pattern}).*$", output, re.IGNORECASE | re.MULTILINE):
            return RuntimeUnavailable(problem, f"Apptainer says: {found[0].strip()}\n{hint} Or use --runtime venv.")
    return None


def last_lines(output: str) -> str:
    """Returns the end of the output, without the general advice that would push the cause out of view."""
    lines = [line.rstrip()[-300:] for line in output.splitlines() if line.strip() and not line.startswith("INFO:")]
    return "\n".join(lines[-12:])
