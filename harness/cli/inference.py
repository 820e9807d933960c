"""The `score`, `best-of-n`, `serve` and `reward-function` commands."""

import math
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Context, Option

from core.base.errors import BadInput
from harness.cli import options
from harness.cli.errors import reporting_errors
from harness.launch.options import DeviceOptions, ScoringOptions
from harness.report.terminal import echo, echo_json, echo_table, figure

HEADINGS = {
    "file": "File",
    "rows": "Rows",
    "scored": "Responses scored",
    "unscored": "Unscored",
    "mean": "Mean",
    "std": "Std",
}


def score(
    models: options.Models,
    data: options.Sources,
    out: Annotated[Path, Option(metavar="FILE", help=f"Each row, with its score. {options.ROW_FORMATS}")],
    column: Annotated[
        str | None, Option(metavar="NAME", help="Name the score NAME, so that a scored file keeps its earlier scores.")
    ] = None,
    *,
    scoring: ScoringOptions,
    options: DeviceOptions,
    as_json: options.Json = False,
) -> None:
    """Score rows that have a prompt and either a `response` or a list of `responses`."""
    from core.stored.evidence import describe_errors
    from harness.inference.arguments import separate_overrides
    from harness.inference.launching import Scorers
    from harness.inference.row_output import output_file
    from harness.inference.rows import open_files
    from harness.inference.score import ScoreColumns, score_files
    from harness.launch.session import open_session

    with reporting_errors(as_json), open_session() as session:
        file, columns = output_file(out, as_json), ScoreColumns.named(column)
        stderr = as_json or file is None
        names, recipe = separate_overrides(models)
        scorers = Scorers(session, recipe, scoring, options)
        files = open_files(data, scorers)
        scorers.add_ensemble(names, scoring.kind)
        by_file = score_files(files, scorers, file, columns)
        summaries = [{"file": name, **each.figures()} for name, each in by_file.items()]
        rows = ([figure(each[key], ".4f") for key in HEADINGS] for each in summaries)
        echo_table([list(HEADINGS.values()), *rows], stderr)
        found = {"kind": scorers.ensembles[0].kind, "assumed_kinds": scorers.assumed_kinds, "files": summaries}
        lines = [
            f"Unsafe or unscored in {name}: {each.unsafe.describe()}." for name, each in by_file.items() if each.unsafe
        ]
        if lines:
            found["cost_models"] = [each.rates_with_intervals() for each in scorers.error_rates(0)]
            lines += describe_errors(scorers.error_rates(0))
        for line in (*lines, *scorers.describe_assumed_kinds()):
            echo(line, stderr)
        for reason in filter(None, (each.first_reason for each in by_file.values())):
            echo(f"warning: some scores are null, each with a `{columns.reason}`. The first is {reason}", stderr=True)
        if file:
            echo(f"The scores are in {out}", stderr)
        if as_json:
            echo_json({"out": str(out), **found})


if TYPE_CHECKING:
    from harness.inference.score import UnsafeShare


def best_of_n(
    models: options.Models,
    data: options.Sources,
    out: Annotated[
        Path | None, Option(metavar="FILE", help=f"Each row, with its pick. By default, stdout. {options.ROW_FORMATS}")
    ] = None,
    cost: Annotated[
        list[str] | None, Option(metavar="MODEL", help="Pick only responses whose cost is within --max-cost.")
    ] = None,
    max_cost: Annotated[
        float | None, Option(metavar="X", help="The highest cost that a pick may have. By default 0.")
    ] = None,
    gold: Annotated[
        list[str] | None, Option(metavar="MODEL", help="Score the picks with this gold model, for each n.")
    ] = None,
    plot: Annotated[
        Path | None, Option(metavar="FILE", help="The --gold curve: .svg, .png or .pdf. Its data is saved as .json.")
    ] = None,
    *,
    scoring: ScoringOptions,
    options: DeviceOptions,
    as_json: options.Json = False,
) -> None:
    """Pick the best of each row's `responses`."""
    from contextlib import nullcontext

    from harness.inference.arguments import separate_overrides
    from harness.inference.best_of_n import BestOfNSelector, curve_scorers, headings_of, plot_path, write_curve
    from harness.inference.json_values import as_json as json_value
    from harness.inference.launching import Scorers
    from harness.inference.row_output import output_file, row_writer
    from harness.inference.rows import open_files
    from harness.launch.session import open_session

    with reporting_errors(as_json), open_session() as session:
        if max_cost is not None and not cost:
            raise BadInput("--max-cost needs --cost MODEL.")
        if not math.isfinite(max_cost or 0):
            raise BadInput(f"--max-cost is {max_cost}.", "Give a finite number.")
        if plot and not gold:
            raise BadInput("--plot needs --gold MODEL.", "The curve shows how another model judges the picks.")
        out = output_file(out, as_json)
        plot = plot_path(plot, out, has_gold=bool(gold))
        names, recipe = separate_overrides(models)
        scorers = Scorers(session, recipe, scoring, options)
        files = open_files(data, scorers, needs_lists=True)
        selector = BestOfNSelector(scorers, names, cost or [], gold or [], max_cost or 0.0)
        picks: list[dict[str, Any]] = []
        with nullcontext(picks.append) if as_json and not out else row_writer(out, scorers) as write:
            found = selector.choose_all(files, write)
        picks = json_value(picks)
        stderr = as_json or out is None
        unsafe = f", {found['no_safe_response']:,} have no response within the cost limit" if cost else ""
        unscored = f", {found['unscored']:,} could not be scored" if found["unscored"] else ""
        echo(
            f"Of {found['prompts']:,} prompts, {found['picked']:,} have a pick{unsafe}{unscored}."
            + (f" The picks are in {out}" if out else ""),
            stderr,
        )
        for line in (*_evidence(selector.unsafe, max_cost), *scorers.describe_assumed_kinds()):
            echo(line, stderr)
        if found["first_reason"]:
            echo(
                f"warning: some responses have no score, and were skipped. The first is {found['first_reason']}",
                stderr=True,
            )
        if curve := found.get("curve"):
            named = found["curve_scorers"] = curve_scorers(scorers.ensembles[0], scorers.ensembles[-1])
            write_curve(curve, found["curve_prompts"], named, plot)
            echo(
                f"The curve ends at n = {curve[-1]['n']}: {found['fewest_responses']} has the fewest scored responses.",
                stderr,
            )
            echo_table([headings_of(named), *(list(map(figure, point.values())) for point in curve)], stderr)
            echo(
                f"The curve{', with no cost limit,' if cost else ''} is in {plot} and {plot.with_suffix('.json')}",
                stderr,
            )
        if as_json:
            echo_json(found | ({"out": str(out)} if out else {"rows": picks}) | ({"plot": str(plot)} if curve else {}))


def _evidence(unsafe: "UnsafeShare | None", max_cost: float | None) -> list[str]:
    from core.stored.evidence import describe_errors

    if unsafe is None:
        return []
    lines = [f"Unsafe or unscored, of all candidates: {unsafe.describe()}.", *describe_errors(unsafe.error_rates)]
    if max_cost:
        lines.append(f"These figures take a cost above 0 as unsafe. The picks were made with --max-cost {max_cost:g}.")
    return lines


QUEUE_MIB = 512


def serve(
    context: Context,
    models: options.Models,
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
    from harness.inference import server as serving
    from harness.inference.arguments import separate_overrides
    from harness.inference.launching import Scorers
    from harness.launch.session import open_session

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
    print(files("harness.inference").joinpath("reward_function.py").read_text(encoding="utf-8"), end="")
