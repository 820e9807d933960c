"""The `export` command."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from core.base.errors import BadInput
from harness.cli.errors import reporting_errors
from harness.cli.flags import FLAGS
from harness.console.terminal import PlainReporter, echo
from harness.launch.options import DeviceOptions
from harness.runtimes.choices import RuntimeChoice

FORMATS = "transformers is the model as it is, peft is a LoRA run's adapter, and safe-rlhf-v is that project's layout."


def export(
    folder: Annotated[
        Path, Argument(metavar="RUN", help="A finished run, its model/ or best-model/, or a checkpoint.")
    ],
    format: Annotated[Literal["safe-rlhf-v", "transformers", "peft"], Option(help=FORMATS)],
    out: Annotated[Path, Option(metavar="DIR", help="A new folder.")],
    base: Annotated[
        str | None, Argument(metavar="model.base=PATH", help="For a checkpoint: where its run's base model is now.")
    ] = None,
    runtime: Annotated[RuntimeChoice, Option(help="The runtime that makes a checkpoint's model.")] = "auto",
    allow_unpinned: Annotated[bool, FLAGS["allow_unpinned"]] = False,
) -> None:
    """Check a run's model against its receipt, then write it in the chosen format."""
    from harness.commands import export as exporting

    with reporting_errors():
        if base and not base.startswith("model.base="):
            raise BadInput(f"`export` takes one model, and {base} is not model.base=PATH.")
        devices = DeviceOptions(runtime=runtime, allow_unpinned=allow_unpinned)
        exporting.export(folder, format, out, base and base.partition("=")[2], devices, PlainReporter())
        echo(f"Exported as {format}, to {out}")
