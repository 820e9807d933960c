"""The options of the commands that score."""

from dataclasses import dataclass
from typing import Annotated, Literal

from typer import Option


@dataclass(frozen=True)
class ScoringOptions:
    precision: Annotated[
        Literal["bf16", "fp32"] | None, Option(help="By default fp32 on a CPU, and on a GPU the model's own.")
    ] = None
    bits: Annotated[Literal["8", "4"] | None, Option(help="Hold the language model's layers in so many bits.")] = None
    ensemble: Annotated[
        Literal["mean", "worst", "uncertainty", "random"] | None,
        Option(help="How several models answer. By default, mean."),
    ] = None
    uncertainty_weight: Annotated[float, Option(min=0, metavar="X", help="The weight of the members' variance.")] = 0.5
    seed: Annotated[int, Option(metavar="N", help="For --ensemble random.")] = 0
    normalize: Annotated[
        bool, Option("--normalize", "--normalise", help="Scale by each model's held-out mean and deviation.")
    ] = False
    kind: Annotated[Literal["rm", "cm"] | None, Option(help="What other people's models are. By default, rm.")] = None
    skip_probes: Annotated[bool, Option("--skip-probes", help="Score even if an export fails its own probes.")] = False
