"""The arguments that several commands share."""

import functools
import inspect
from collections.abc import Callable
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from harness.launch_options import LaunchOptions


class KindName(StrEnum):
    rm = "rm"
    cm = "cm"


KindArgument = Annotated[KindName, Argument(metavar="KIND", help="rm: a reward model. cm: a safety cost model.")]
RunArgument = Annotated[Path, Argument(metavar="RUN", help="The run folder.")]
Overrides = Annotated[list[str] | None, Argument(metavar="KEY=VALUE", help="Recipe keys, such as train.epochs=1.")]
ResumeOverrides = Annotated[
    list[str] | None,
    Argument(metavar="KEY=VALUE", help="compute.* and checkpoint.* keys, and where a moved input now is."),
]
RecipeOption = Annotated[
    str | None,
    Option(metavar="NAME|FILE", help="tiny (the default), llava-1.5-7b, smolvlm-256m, smollm2-135m, or a YAML file."),
]
Out = Annotated[Path | None, Option(metavar="RUN", help="The run folder. By default, a new one under runs/.")]
Json = Annotated[bool, Option("--json", help="Put one JSON document on stdout, and all else on stderr.")]


def with_launch_options(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer each field of LaunchOptions in the place of the command's `options` parameter."""
    fields = inspect.signature(LaunchOptions).parameters
    parameters = []
    for parameter in inspect.signature(command).parameters.values():
        spread = fields.values() if parameter.name == "options" else [parameter]
        parameters += [each.replace(kind=parameter.kind) for each in spread]

    @functools.wraps(command)
    def spread_out(**arguments: Any) -> None:
        command(options=LaunchOptions(**{name: arguments.pop(name) for name in fields}), **arguments)

    vars(spread_out)["__signature__"] = inspect.Signature(parameters)
    spread_out.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return spread_out
