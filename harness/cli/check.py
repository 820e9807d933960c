"""The `check` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from harness.cli import options as shared
from harness.cli.errors import reporting_errors
from harness.console.terminal import echo, echo_json
from harness.runtimes.choices import RuntimeChoice


def check(
    data: Annotated[
        str | None,
        Argument(metavar="DATA", help="A file, folder, glob or hub data set. By default, the recipe's data."),
    ] = None,
    overrides: shared.Overrides = None,
    kind: Annotated[
        shared.KindName | None, Option(help="By default, the first of rm, cm, sft and grpo that fits the columns.")
    ] = None,
    recipe: Annotated[
        str | None,
        Option(metavar="NAME|FILE", help="Also tokenize, with this recipe's model. model.source= does so too."),
    ] = None,
    shows_all: Annotated[bool, Option("--all", help="List every problem, not just ten per cause.")] = False,
    runtime: Annotated[RuntimeChoice, Option(help="The runtime to tokenize in, if a model is given.")] = "auto",
    as_json: shared.Json = False,
) -> None:
    """Report a data set's problems and statistics. Needs no GPU."""
    from harness.cli.check_report import print_check
    from harness.commands import check as checking
    from harness.launch.placement import Placement
    from harness.launch.session import open_session

    with reporting_errors(as_json) as document, open_session() as session:
        if (
            data
            and data.partition("=")[0].startswith(("data.", "model.", "loss."))
            and "=" in data
            and not Path(data).exists()
        ):
            overrides = [data, *(overrides or [])]
            data = None
        placement = Placement(runtime=runtime)
        found = checking.check(data, overrides or [], kind.value if kind else None, recipe, placement, session)
        print_check(found.report, shows_all, stderr=as_json)
        document.update(found.report)
        if found.refusal:
            raise found.refusal
        echo("\nThe data can be trained on.", stderr=as_json)
        if as_json:
            echo_json(found.report)
