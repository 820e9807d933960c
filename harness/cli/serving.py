"""The `serve` command."""

from pathlib import Path
from typing import Annotated

from typer import Option

from harness.cli import options as shared
from harness.cli.errors import reporting_errors
from harness.launch.options import DeviceOptions
from harness.scoring.options import ScoringOptions


def serve(
    models: shared.Models,
    port: Annotated[int, Option(min=0, max=65535, metavar="N", help="0 picks a free port.")] = 5000,
    host: Annotated[str, Option(metavar="ADDRESS", help="Where to listen.")] = "127.0.0.1",
    token: Annotated[
        str | None,
        Option(
            envvar="SCOREWRIGHT_TOKEN",
            metavar="TEXT",
            help="Require this bearer token. As a flag, it is visible in `ps`.",
        ),
    ] = None,
    token_file: Annotated[Path | None, Option(metavar="FILE", help="Read the token from this file.")] = None,
    max_waiting: Annotated[
        int, Option(min=1, metavar="N", help="The most requests in progress at once. Further ones get a 429.")
    ] = 64,
    *,
    scoring: ScoringOptions,
    options: DeviceOptions,
) -> None:
    """Serve scores over HTTP, for PPO trainers and other programs."""
    from harness.launch.session import open_session
    from harness.scoring import server as serving
    from harness.scoring.arguments import separate_overrides
    from harness.scoring.scorers import Scorers

    with reporting_errors(), open_session() as session:
        names, recipe = separate_overrides(models)
        address, secret = serving.resolve_listen_address(host, port), serving.read_token(token, token_file)
        scorers = Scorers(session, recipe, scoring, options)
        scorers.add_ensemble(names, scoring.kind)
        serving.serve(scorers, address, secret, max_waiting)
