"""`check`."""

from typing import Annotated

from typer import Argument, Option

from core.base.errors import BadInput
from harness.cli import options as shared
from harness.cli.errors import reporting_errors
from harness.console.terminal import echo, echo_json
from harness.launch.options import DeviceOptions, RuntimeChoice


def check(
    data: Annotated[str, Argument(metavar="DATA", help="A file, folder, glob or hub data set.")],
    overrides: shared.Overrides = None,
    kind: Annotated[shared.KindName | None, Option(help="By default rm, or else what the columns allow.")] = None,
    recipe: Annotated[
        str | None, Option(metavar="NAME|FILE", help="Tokenise with its model, as model.source= does.")
    ] = None,
    shows_all: Annotated[bool, Option("--all", help="List every problem, and not ten of each cause.")] = False,
    runtime: Annotated[RuntimeChoice, Option(help="Where to tokenise, if there is a model.")] = "auto",
    as_json: shared.Json = False,
) -> None:
    """Report all that is wrong with some data, and what it is like. It takes no GPU."""
    from core.recipe.loading import load_recipe
    from harness.commands import check as checking
    from harness.host.paths import RECIPES
    from harness.launch.session import open_session

    with reporting_errors(as_json) as document, open_session(DeviceOptions(runtime=runtime)) as session:
        given = ["data.eval_fraction=0", *(overrides or []), f"data.train={data}"]
        has_model = recipe is not None or any(each.startswith("model.source=") for each in given)
        found = checking.check(kind.value if kind else None, load_recipe(recipe, given, RECIPES), has_model, session)
        checking.print_check(found.report, shows_all, stderr=as_json)
        document.update(found.report)
        if found.refusal and found.report.get("broken") and "data.bad_rows=skip" in found.refusal.hint:
            hint = "Fix them, or set data.bad_rows=skip to leave them out."
            raise BadInput("training would stop at the broken rows above.", hint)
        if found.refusal:
            raise found.refusal
        echo("\nIt can be trained on.", stderr=as_json)
        if as_json:
            echo_json(found.report)
