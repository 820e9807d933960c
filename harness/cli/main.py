"""The `scorewright` command."""

from typing import Annotated

import typer

from harness.cli import archive, host, runs, training
from harness.cli.options import with_option_groups
from trainer import __version__

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for launching in (training.train, training.plan, training.resume):
    app.command()(with_option_groups(launching))
for command in (runs.stop, runs.runs, host.gpus, host.doctor, host.pin, host.image):
    app.command()(command)
app.add_typer(archive.app, name="archive")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"scorewright {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Train reward and safety cost models on shared GPU hosts, with the same bits every time and a receipt."""


def main() -> None:
    app(prog_name="scorewright")
