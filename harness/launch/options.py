"""The options that say where and how a model is run."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

RuntimeChoice = Literal["auto", "docker", "venv"]


def _flag(name: str, description: str) -> object:
    return Option(name, help=description)


@dataclass(frozen=True)
class DeviceOptions:
    """Every command that runs a model takes these."""

    gpus: Annotated[int | None, Option(min=1, metavar="N", help="Take this many idle GPUs.")] = None
    gpu_ids: Annotated[str | None, Option(metavar="ID,ID", help="Take these GPUs: nvidia-smi's indices, or UUIDs.")] = (
        None
    )
    cpu_ranks: Annotated[int | None, Option(min=1, metavar="N", help="Use no GPU, and this many processes.")] = None
    runtime: Annotated[RuntimeChoice, Option(help="auto takes docker where it can, and says why if not.")] = "auto"
    wait: Annotated[bool, _flag("--wait", "Queue until enough GPUs are idle.")] = False
    allow_unpinned: Annotated[bool, _flag("--allow-unpinned", "Use this Python's own packages. Recorded.")] = False


@dataclass(frozen=True)
class LaunchOptions(DeviceOptions):
    """`train`, `plan` and `resume` take these."""

    detach: Annotated[bool, _flag("--detach", "Return once the run trains or queues, and leave it going.")] = False
    restarts: Annotated[int, Option(min=0, metavar="N", help="Resume by itself after so many crashes.")] = 0
    nodes: Annotated[int, Option(min=1, metavar="N", help="The number of machines. Give the command on each.")] = 1
    node_rank: Annotated[int | None, Option(min=0, metavar="N", help="This machine's number, from 0.")] = None
    master: Annotated[str | None, Option(metavar="HOST:PORT", help="Node 0's address, and a free port on it.")] = None
    run_id: Annotated[str | None, Option(metavar="ID", help="A name for this launch, the same on every node.")] = None
    ignore_estimates: Annotated[
        bool, _flag("--ignore-estimates", "Start even if the plan says that it will not fit.")
    ] = False
    sign_key: Annotated[Path | None, Option(metavar="FILE", help="Sign the receipt with this key, from `keygen`.")] = (
        None
    )
    wandb: Annotated[str | None, Option(metavar="PROJECT", help="Send the curves to Weights & Biases.")] = None

    def words(self) -> list[str]:
        """As they were given, less the host's address and the key's path, which are not for a receipt."""
        words = []
        for name, value in vars(self).items():
            if value != getattr(LaunchOptions, name) and name not in ("master", "sign_key"):
                words += [f"--{name.replace('_', '-')}", *([] if value is True else [str(value)])]
        return words
