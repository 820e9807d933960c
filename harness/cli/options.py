"""The arguments and flags that several commands share."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import is_dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from core.kinds import KINDS
from harness.runtimes.choices import CHOICE_HELP

KindName = StrEnum("KindName", list(KINDS))  # type: ignore[misc]
"""typer takes its choices from an enum."""


KindArgument = Annotated[
    KindName, Argument(metavar="KIND", help=" ".join(f"{kind.name}: {kind.title}." for kind in KINDS.values()))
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
        help="A built-in recipe, a YAML file, or an earlier run's receipt. The built-in ones are tiny, smollm2-135m, "
        "smolvlm-256m, llava-1.5-7b, llava-1.5-7b-lora, llava-1.5-7b-ppo, qwen2.5-vl-7b, qwen3-8b and qwen3-32b. "
        "The default is tiny, or the keys' own defaults, which suit the 7B, if you give model.source.",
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
ReportFile = Annotated[
    Path | None,
    Option(
        "--report",
        "--out",
        metavar="FILE",
        help="The HTML page, or JSON if it ends in .json. - is stdout. By default, a page in runs/.",
    ),
]


# The flags of the option groups in harness/launch/options.py, by their fields' names.
FLAGS = {
    "gpus": Option(min=1, metavar="N", help="Use this many idle GPUs."),
    "gpu_ids": Option(metavar="ID,ID", help="Use these GPUs: nvidia-smi's indices, or UUIDs."),
    "cpu_ranks": Option(min=1, metavar="N", help="Use the CPU, with this many processes."),
    "runtime": Option(help=CHOICE_HELP),
    "wait": Option("--wait", help="Queue until enough GPUs are idle."),
    "allow_unpinned": Option(
        "--allow-unpinned", help="Use this Python's packages instead of the pinned ones. The receipt records this."
    ),
    "detach": Option("--detach", help="Return once the run is training or queued, and leave it running."),
    "restarts": Option(min=0, metavar="N", help="Resume automatically after a crash, up to this many times."),
    "nodes": Option(min=1, metavar="N", help="The number of machines. Run the command on each."),
    "node_rank": Option(min=0, metavar="N", help="This machine's number, from 0."),
    "master": Option(metavar="HOST:PORT", help="Node 0's address, and a free port on it."),
    "run_id": Option(metavar="ID", help="A name for this launch, the same on every node."),
    "ignore_estimates": Option("--ignore-estimates", help="Start even if the run is estimated not to fit."),
    "sign_key": Option(metavar="FILE", help="Sign the receipt with this key, from `keygen`."),
    "wandb": Option(metavar="PROJECT", help="Log the metrics to Weights & Biases, and in RL a sample of the text."),
    "vary": Option(metavar="KEY=A,B,C", help="Train one run for each value. Repeat it for a grid of several keys."),
    "seeds": Option(metavar="N,N", help="Train one run for each seed, in seed-N. They are an ensemble."),
    "parallel": Option(
        min=1, metavar="N", help="The most runs of a sweep at once. By default, as many as find idle GPUs."
    ),
    "allow_changed_environment": Option(
        "--allow-changed-environment",
        help="Resume even if the training code, packages, Python or runtime changed. The receipt records this.",
    ),
    "source": Option(
        metavar="recorded|DIR",
        help="Run the release that made the run, from the source kept beside it or from a checkout. It has no sandbox.",
    ),
    "precision": Option(
        help="By default bf16, but fp32 if Scorewright trained any of the models in it, or on a CPU without bf16."
    ),
    "bits": Option(help="Quantize the language model's layers to this many bits."),
    "ensemble": Option(help="How to combine several models' scores. By default, mean."),
    "uncertainty_weight": Option(
        min=0, metavar="X", help="The weight of the variance penalty in --ensemble uncertainty."
    ),
    "seed": Option(metavar="N", help="The seed of --ensemble random, and of a policy's responses."),
    "normalize": Option(
        "--normalize", "--normalise", help="Standardize scores by each model's held-out mean and standard deviation."
    ),
    "kind": Option(help="Whether third-party models give rewards or costs. By default, rm."),
    "skip_probes": Option("--skip-probes", help="Do not check that a model reproduces the test scores saved with it."),
}


def with_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Replaces each dataclass parameter of a command with one flag for each of the dataclass's fields."""
    original = inspect.signature(command).parameters
    groups: dict[str, Any] = {name: each.annotation for name, each in original.items() if is_dataclass(each.annotation)}
    fields = {name: inspect.signature(group).parameters for name, group in groups.items()}
    parameters = []
    for name, parameter in original.items():
        flags = [
            field.replace(kind=parameter.kind, annotation=Annotated[field.annotation, FLAGS[key]])
            for key, field in fields.get(name, {}).items()
        ]
        parameters += flags or [parameter]

    @functools.wraps(command)
    def with_flags(**arguments: Any) -> None:
        options = {name: groups[name](**{key: arguments.pop(key) for key in keys}) for name, keys in fields.items()}
        command(**options, **arguments)

    vars(with_flags)["__signature__"] = inspect.Signature(parameters)
    with_flags.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return with_flags
