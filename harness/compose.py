"""The entry point under Compose, where the whole harness runs inside the container.

Compose cannot pass the caller's uid by itself, so this starts as root and switches to the project folder's owner.

Reference: environment > Runtimes > Compose

All of Scorewright runs inside the container, as the owner of the project folder, and can see only that folder. No
service gets the Docker socket. The `gpu` service refuses GPUs that are not idle, and shares the host's locks. It has
network access, and downloads into `./.cache`. It passes `GPU_IDS` as one comma-separated device id, which NVIDIA's hook
accepts but an engine that uses CDI may not. With Compose 1, run `docker-compose build` after the source changes.
"""

import os
import sys
from contextlib import suppress
from pathlib import Path

from harness.launch.gpus import lock_folder


def main(arguments: list[str]) -> None:
    with suppress(OSError):
        lock_folder().chmod(0o1777)  # if the container engine created it, the host's users cannot write to it
    project = Path.cwd().stat()
    if os.getuid() == 0 and project.st_uid != 0:
        os.setgroups([])
        os.setgid(project.st_gid)
        os.setuid(project.st_uid)
    # The container sees only the GPUs in GPU_IDS, and renumbers them, so a count is enough.
    if arguments[:1] in (["train"], ["resume"]) and "GPU_IDS" in os.environ:
        arguments += ["--gpus", str(len(os.environ["GPU_IDS"].split(",")))]
    if arguments[:1] in (["train"], ["resume"]):
        arguments += ["--runtime", "venv"]
    os.execv(sys.executable, [sys.executable, "-m", "harness", *arguments])


if __name__ == "__main__":
    main(sys.argv[1:])
