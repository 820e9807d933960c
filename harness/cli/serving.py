"""The `serve` and `reward-function` commands."""

from importlib.resources import files
from pathlib import Path
from typing import Annotated, Literal

from typer import Context, Option

from harness.cli import options as shared
from harness.cli.errors import reporting_errors
from harness.launch.options import DeviceOptions
from harness.scoring.options import ScoringOptions

QUEUE_MIB = 512


def serve(
    context: Context,
    models: shared.Models,
    port: Annotated[int, Option(min=0, max=65535, metavar="N", help="0 picks a free port.")] = 5000,
    host: Annotated[
        str, Option(metavar="ADDRESS", help="Where to listen. Beyond loopback, a token is needed.")
    ] = "127.0.0.1",
    token: Annotated[
        str | None,
        Option(
            envvar="SCOREWRIGHT_TOKEN",
            metavar="TEXT",
            help="Require this bearer token. As a flag, it is visible in `ps`.",
        ),
    ] = None,
    token_file: Annotated[Path | None, Option(metavar="FILE", help="Read the token from this file.")] = None,
    allow_unauthenticated: Annotated[
        bool, Option("--allow-unauthenticated", help="Listen beyond loopback even with no token.")
    ] = False,
    cost: Annotated[
        list[str] | None, Option(metavar="MODEL", help="Take this cost model's score from the reward. Can be repeated.")
    ] = None,
    cost_weight: Annotated[
        float | None, Option(min=0, metavar="W", help="Serve the reward less W times the cost. By default 1.")
    ] = None,
    too_long: Annotated[
        Literal["error", "truncate"],
        Option(help="Give a row that is too long a 422, or cut the end off its response and say so in the reply."),
    ] = "error",
    max_waiting: Annotated[
        int,
        Option(
            min=1,
            metavar="N",
            help="The most requests in progress at once. Further ones queue, but if you give this without "
            "--queue-mib they get a 429.",
        ),
    ] = 64,
    queue_mib: Annotated[
        int | None,
        Option(min=0, metavar="N", help=f"The most MiB of requests to hold. By default {QUEUE_MIB}. More get a 429."),
    ] = None,
    *,
    scoring: ScoringOptions,
    options: DeviceOptions,
) -> None:
    """Serve scores over HTTP, for RL trainers and other programs."""
    from harness.launch.session import open_session
    from harness.scoring import server as serving
    from harness.scoring.arguments import separate_overrides
    from harness.scoring.scorers import Scorers

    with reporting_errors(), open_session() as session:
        names, recipe = separate_overrides(models)
        secret = serving.read_token(token, token_file)
        address = serving.resolve_listen_address(host, port, needs_loopback=not (secret or allow_unauthenticated))
        scorers = Scorers(session, recipe, scoring, options)
        served_cost = serving.add_models(scorers, names, cost or [], cost_weight)
        if queue_mib is None:  # --max-waiting alone asks for a 429 in place of a queue
            source = context.get_parameter_source("max_waiting")
            queue_mib = QUEUE_MIB if source and source.name == "DEFAULT" else 0
        serving.serve(scorers, address, secret, serving.Rules(max_waiting, queue_mib, too_long), served_cost)


def reward_function() -> None:
    """Print a file of reward functions that call `serve`, for TRL, verl and OpenRLHF.

    Save it beside your trainer: scorewright reward-function > scorewright_reward.py
    """
    print(files("harness.scoring").joinpath("reward_function.py").read_text(encoding="utf-8"), end="")
