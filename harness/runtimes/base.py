"""What the supervisor asks of a runtime."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol

from core.protocol.run_folder import RunFolder

Stage = Literal["probe", "prepare", "rehearse", "train", "score"]
Wait = Callable[[float], int | None]
"""Waits at most so many seconds, and gives the exit code if the trainer has ended."""

NETWORK_SETTINGS = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_", "NCCL_IB_", "NCCL_NET")
GPU_SETTINGS = ("NCCL_DEBUG", "NCCL_P2P_", "NCCL_SHM_DISABLE")


@dataclass(frozen=True)
class Launch:
    stage: Stage
    run: RunFolder
    inputs: dict[str, Path]
    """What the trainer may read, by the name under which it finds it."""
    gpu_uuids: list[str] = field(default_factory=list)
    lock_descriptors: tuple[int, ...] = ()
    needs_network: bool = False
    published: tuple[str, int] | None = None
    """The address and port of the host at which a server is reached."""

    def arguments(self, run: Path, inputs: Path, source: Path) -> list[str]:
        """For Python, given where the runtime shows these three folders."""
        lock = source / "pins" / "runtime.txt"
        return ["-u", "-m", "trainer", self.stage, *map(str, (run, self.run.node, self.run.attempt, inputs, lock))]

    def environment(self, home: Path, source: Path) -> dict[str, str]:
        """All that the trainer is given. The host's environment may hold tokens, and could change the bits."""
        passed_on = (NETWORK_SETTINGS if self.needs_network else ()) + (GPU_SETTINGS if self.gpu_uuids else ())
        return {name: value for name, value in os.environ.items() if name.startswith(passed_on)} | {
            "HOME": str(home),
            "USER": "scorewright",
            "LANG": "C.UTF-8",
            "PYTHONPATH": str(source),
            "PYTHONSAFEPATH": "1",
            "HF_HUB_OFFLINE": "1",
            "TORCHINDUCTOR_CACHE_DIR": str(home / "inductor"),
            "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
            "CUDA_VISIBLE_DEVICES": ",".join(self.gpu_uuids),
        }


class Runtime(Protocol):
    def describe(self) -> dict[str, Any]:
        """For the receipt."""

    def start(self, launch: Launch) -> AbstractContextManager[Wait]:
        """Output goes to the run's log. On leaving, no process or container of the launch remains."""
