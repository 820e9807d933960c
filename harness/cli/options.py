"""The arguments that several commands share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option


class KindName(StrEnum):
    rm = "rm"
    cm = "cm"


class RuntimeName(StrEnum):
    auto = "auto"
    docker = "docker"
    venv = "venv"


KindArgument = Annotated[KindName, Argument(metavar="KIND", help="rm: a reward model. cm: a safety cost model.")]
Overrides = Annotated[list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Recipe keys, such as train.epochs=1.")]
RecipeOption = Annotated[
    str | None,
    Option(metavar="NAME|FILE", help="tiny (the default), llava-1.5-7b, smolvlm-256m, smollm2-135m, or a YAML file."),
]
Out = Annotated[Path | None, Option(metavar="RUN", help="The run folder. By default, a new one under runs/.")]
Gpus = Annotated[int | None, Option(min=1, metavar="N", help="Take this many idle GPUs.")]
GpuIds = Annotated[str | None, Option(metavar="ID,ID", help="Take these GPUs: nvidia-smi's indices, or UUIDs.")]
CpuRanks = Annotated[int | None, Option(min=1, metavar="N", help="Use no GPU, and this many processes.")]
RuntimeOption = Annotated[RuntimeName, Option(help="auto takes docker where it can, and says why if it cannot.")]
Wait = Annotated[bool, Option("--wait", help="Queue until enough GPUs are idle.")]
Detach = Annotated[bool, Option("--detach", help="Return once the run trains or queues, and leave it going.")]
Json = Annotated[bool, Option("--json", help="Put one JSON document on stdout, and all else on stderr.")]
AllowUnpinned = Annotated[
    bool, Option("--allow-unpinned", help="Train with this interpreter's packages, whatever their versions. Recorded.")
]
IgnoreEstimates = Annotated[
    bool, Option("--ignore-estimates", help="Start even if the plan says that memory or disk will not do.")
]
Nodes = Annotated[int, Option(min=1, metavar="N", help="The number of machines. Give this command on each.")]
NodeRank = Annotated[int | None, Option(min=0, metavar="N", help="This machine's number, from 0.")]
Master = Annotated[str | None, Option(metavar="HOST:PORT", help="Node 0's address, and a free port on it.")]
RunId = Annotated[str | None, Option(metavar="ID", help="A name for this launch, the same on every node.")]
