"""The `export` command."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from harness.cli.errors import reporting_errors
from harness.console.terminal import echo

FORMATS = "transformers is the model as it is, peft is a LoRA run's adapter, and safe-rlhf-v is that project's layout."


def export(
    folder: Annotated[Path, Argument(metavar="RUN", help="A finished run, or its model folder.")],
    format: Annotated[Literal["safe-rlhf-v", "transformers", "peft"], Option(help=FORMATS)],
    out: Annotated[Path, Option(metavar="DIR", help="A new folder.")],
) -> None:
    """Check a run's model against its receipt, then write it in the chosen format."""
    from harness.commands import export as exporting

    with reporting_errors():
        exporting.export(folder, format, out)
        echo(f"Exported as {format}, to {out}")
