"""The arguments that several commands share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option


class KindName(StrEnum):
    rm = "rm"
    cm = "cm"
    sft = "sft"
    dpo = "dpo"
    grpo = "grpo"
    ppo = "ppo"


KindArgument = Annotated[
    KindName,
    Argument(metavar="KIND", help="rm: a reward model. cm: a safety cost model. sft, dpo, grpo or ppo: a policy."),
]
RunArgument = Annotated[Path, Argument(metavar="RUN", help="The run folder, or a sweep's.")]
ArtifactsArgument = Annotated[
    Path, Argument(metavar="RUN", help="A run folder, a model folder, a bundle, or a receipt.json by itself.")
]
Overrides = Annotated[list[str] | None, Argument(metavar="KEY=VALUE", help="Recipe keys, such as train.epochs=1.")]
ResumeOverrides = Annotated[
    list[str] | None,
    Argument(metavar="KEY=VALUE", help="compute.* and checkpoint.* keys, and the new path of any moved input."),
]
RecipeOption = Annotated[
    str | None,
    Option(
        metavar="NAME|FILE",
        help="tiny (the default), llava-1.5-7b, llava-1.5-7b-lora, smolvlm-256m, smollm2-135m, a YAML file, "
        "or an earlier run's receipt.",
    ),
]
SourceOption = Annotated[
    str | None,
    Option(
        metavar="recorded|DIR",
        help="Run the release that made the run, from the source kept beside it or from a checkout. It has no sandbox.",
    ),
]
Sources = Annotated[list[str], Option("--data", metavar="FILE", help="A file, folder or glob. Can be repeated.")]
ROW_FORMATS = "The suffix gives the format: .jsonl, .json, .csv, .tsv, .parquet, or such as .jsonl.gz. - is stdout."
Out = Annotated[Path | None, Option(metavar="RUN", help="The run folder. By default, a new one under runs/.")]
Json = Annotated[bool, Option("--json", help="Print one JSON document to stdout, and everything else to stderr.")]


MovedInputs = Annotated[
    list[str] | None,
    Argument(metavar="KEY=VALUE", help="The new path of a moved input, such as model.source or data.train."),
]
Models = Annotated[
    list[str],
    Argument(
        metavar="MODEL...",
        help="Run folders, model folders or hub ids, and any overrides, such as data.columns.prompt=NAME.",
    ),
]
Report = Annotated[
    Path | None,
    Option(
        "--report",
        "--out",
        metavar="FILE",
        help="The HTML page, or JSON if it ends in .json. - is stdout. By default, a page in runs/.",
    ),
]
