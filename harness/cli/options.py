"""The arguments that several commands share."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import is_dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option


class KindName(StrEnum):
    rm = "rm"
    cm = "cm"
    sft = "sft"
    dpo = "dpo"


KindArgument = Annotated[
    KindName, Argument(metavar="KIND", help="rm: a reward model. cm: a safety cost model. sft or dpo: a policy.")
]
RunArgument = Annotated[Path, Argument(metavar="RUN", help="The run folder.")]
Overrides = Annotated[list[str] | None, Argument(metavar="KEY=VALUE", help="Recipe keys, such as train.epochs=1.")]
ResumeOverrides = Annotated[
    list[str] | None,
    Argument(metavar="KEY=VALUE", help="compute.* and checkpoint.* keys, and where a moved input now is."),
]
RecipeOption = Annotated[
    str | None,
    Option(
        metavar="NAME|FILE",
        help="tiny (the default), llava-1.5-7b, llava-1.5-7b-lora, smolvlm-256m, smollm2-135m, or a YAML file.",
    ),
]
Out = Annotated[Path | None, Option(metavar="RUN", help="The run folder. By default, a new one under runs/.")]
Json = Annotated[bool, Option("--json", help="Put one JSON document on stdout, and all else on stderr.")]


def with_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer each field of a dataclass in the place of the command's parameter of that type."""
    own = inspect.signature(command).parameters
    groups: dict[str, Any] = {name: each.annotation for name, each in own.items() if is_dataclass(each.annotation)}
    fields = {name: inspect.signature(group).parameters for name, group in groups.items()}
    parameters = []
    for name, parameter in own.items():
        parameters += [each.replace(kind=parameter.kind) for each in fields.get(name, {name: parameter}).values()]

    @functools.wraps(command)
    def spread_out(**arguments: Any) -> None:
        gathered = {name: groups[name](**{key: arguments.pop(key) for key in keys}) for name, keys in fields.items()}
        command(**gathered, **arguments)

    vars(spread_out)["__signature__"] = inspect.Signature(parameters)
    spread_out.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return spread_out
