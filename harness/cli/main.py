"""The `scorewright` command."""

from typing import Annotated

import typer

from core import __version__
from harness.cli import (
    archive,
    best_of_n,
    bundle,
    check,
    clean,
    compare,
    completion,
    diff,
    evaluation,
    export,
    host,
    policies,
    receipts,
    replay,
    runs,
    scoring,
    serving,
    training,
)
from harness.cli.flags import with_option_groups
from harness.cli.keys import Command

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for command in (
    *(check.check, training.plan, training.train, runs.runs, runs.logs, runs.stop, training.resume),
    *(compare.compare, clean.clean),
    *(policies.generate, evaluation.evaluate, scoring.score, best_of_n.best_of_n, serving.serve, export.export),
    serving.reward_function,
    *(receipts.verify, replay.replay, bundle.bundle, diff.diff, receipts.keygen, receipts.sign),
    *(host.gpus, host.doctor, host.pin, host.image, completion.completion),
):
    # Without `short_help`, the list of commands would cut a summary off at the end of its line.
    summary = (command.__doc__ or "").partition(". ")[0].partition("\n")[0].removesuffix(".") + "."
    name = "eval" if command is evaluation.evaluate else None
    app.command(name, cls=Command, short_help=summary)(with_option_groups(command))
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
    """Train reward models, safety cost models and policies on shared GPU hosts, reproducibly and with a receipt."""


def main() -> None:
    app(prog_name="scorewright")
