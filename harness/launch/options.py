"""The options that say where and how a model is run. cli/flags.py gives each its flag."""

from dataclasses import dataclass
from pathlib import Path

from harness.runtimes.choices import RuntimeChoice


@dataclass(frozen=True)
class DeviceOptions:
    """Every command that runs a model takes these."""

    gpus: int | None = None
    gpu_ids: str | None = None
    cpu_ranks: int | None = None
    runtime: RuntimeChoice = "auto"
    wait: bool = False
    allow_unpinned: bool = False


@dataclass(frozen=True)
class LaunchOptions(DeviceOptions):
    """`train`, `plan` and `resume` take these."""

    detach: bool = False
    restarts: int = 0
    nodes: int = 1
    node_rank: int | None = None
    master: str | None = None
    run_id: str | None = None
    ignore_estimates: bool = False
    sign_key: Path | None = None
    wandb: str | None = None

    def words(self) -> list[str]:
        """The flags for the receipt. The master's address and the key's path are private, and are left out."""
        words = []
        for name, value in vars(self).items():
            if value != getattr(LaunchOptions, name) and name not in ("master", "sign_key"):
                words += [f"--{name.replace('_', '-')}", *([] if value is True else [str(value)])]
        return words
