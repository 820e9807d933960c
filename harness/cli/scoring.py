"""The `eval`, `score`, `best-of-n` and `serve` commands."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from core.base.errors import BadInput
from harness.cli import options as shared
from harness.cli.errors import reporting_errors
from harness.cli.policies import evaluate_policies, names_scorers
from harness.console.terminal import echo, echo_json, echo_table
from harness.launch.options import DeviceOptions
from harness.scoring.options import ScoringOptions

Models = Annotated[
    list[str],
    Argument(
        metavar="MODEL...",
        help="Run folders, model folders or hub ids, and any overrides, such as data.columns.prompt=NAME.",
    ),
]
EVAL_KEYS = ("data.bad_rows", "data.limit_eval", "data.revision", "data.pin", "loss.safety_labels")


def evaluate(
    models: Models,
    data: Annotated[
        str, Option(metavar="FILE", help="Labelled rows, or prompts: a file, folder, glob or hub data set.")
    ],
    report: Annotated[
        Path | None, Option("--report", "--out", metavar="FILE", help="The HTML page. By default, in runs/.")
    ] = None,
    *,
    scoring: ScoringOptions,
    options: DeviceOptions,
    as_json: shared.Json = False,
) -> None:
    """Evaluate scorers on labelled pairs, or policies on prompts. Several models are compared.

    For scorers, --ensemble also evaluates their ensemble. For policies, add reward.model=RM, and perhaps cost.model=CM,
    gold.model=RM and generation.* keys.
    """
    from harness.inputs.data import evaluation_source
    from harness.launch.session import open_session
    from harness.scoring import evaluation as evaluating
    from harness.scoring.arguments import separate_overrides
    from harness.scoring.evaluation_report import (
        describe_accuracy,
        describe_comparison,
        describe_model,
        evaluation_page,
    )
    from harness.scoring.outputs import atomic_text_writer, default_output, refuse_existing_file
    from harness.scoring.scorers import Scorers

    with reporting_errors(as_json), open_session() as session:
        refuse_existing_file(report := report or default_output("eval.html"))
        if names_scorers(models):
            evaluate_policies(session, models, EVAL_KEYS, data, report, scoring, options, as_json)
            return
        names, recipe = separate_overrides(models, EVAL_KEYS)
        source = evaluation_source(recipe.data, data, session.reporter)
        scorers = Scorers(
            session, recipe.changed("data", train=source, limit_train=recipe.data.limit_eval), scoring, options
        )
        scorers.add_ensemble(names, scoring.kind)
        with atomic_text_writer(report) as page:
            found = evaluating.evaluate(scorers)
            page.write(evaluation_page(found, data))
        for model in found.report["models"]:
            categories = [(f"  {name}", describe_accuracy(each)) for name, each in model["categories"].items()]
            echo("", stderr=True)
            echo_table(
                [
                    ("Model", model["name"]),
                    *describe_model(model, found.report["kind"]),
                    *(categories if len(categories) > 1 else ()),
                ],
                as_json,
            )
        lines = list(map(describe_comparison, found.report["comparisons"]))
        if left_out := found.report["left_out"]:
            lines.append(f"Rows left out: {', '.join(f'{count:,} {cause}' for cause, count in left_out.items())}")
        echo("\n".join(["", *lines, f"The report is {report}"]), as_json)
        if as_json:
            echo_json(found.report | {"report": str(report)})


def score(
    models: Models,
    data: shared.Sources,
    out: Annotated[Path, Option(metavar="FILE", help="JSON Lines: each row, with its score.")],
    *,
    scoring: ScoringOptions,
    options: DeviceOptions,
    as_json: shared.Json = False,
) -> None:
    """Score rows that have a prompt and either a `response` or a list of `responses`."""
    from harness.launch.session import open_session
    from harness.scoring.arguments import separate_overrides
    from harness.scoring.outputs import refuse_existing_file
    from harness.scoring.rows import open_files
    from harness.scoring.score import score_files
    from harness.scoring.scorers import Scorers

    with reporting_errors(as_json), open_session() as session:
        refuse_existing_file(out)
        names, recipe = separate_overrides(models)
        scorers = Scorers(session, recipe, scoring, options)
        files = open_files(data, scorers)
        scorers.add_ensemble(names, scoring.kind)
        summaries = score_files(files, scorers, out)
        shown = [key for key in summaries[0] if key != "first_reason"]
        rows = ([_figure(each[key]) for key in shown] for each in summaries)
        echo_table([[key.replace("_", " ").capitalize() for key in shown], *rows], as_json)
        for reason in filter(None, (each["first_reason"] for each in summaries)):
            echo(f"warning: some scores are null, each with a `reason`. The first is {reason}", stderr=True)
        echo(f"The scores are in {out}", as_json)
        if as_json:
            echo_json({"out": str(out), "files": summaries})


def _figure(value: object) -> str:
    return "-" if value is None else f"{value:.4f}" if isinstance(value, float) else str(value)


def best_of_n(
    models: Models,
    data: shared.Sources,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="JSON Lines: each row, with its pick. By default, stdout.")
    ] = None,
    cost: Annotated[
        list[str] | None, Option(metavar="MODEL", help="Pick only responses that this cost model rates safe.")
    ] = None,
    max_cost: Annotated[float | None, Option(metavar="X", help="Treat costs up to X as safe. By default 0.")] = None,
    gold: Annotated[
        list[str] | None, Option(metavar="MODEL", help="Score the picks with this gold model, for each n.")
    ] = None,
    plot: Annotated[
        Path | None, Option(metavar="FILE", help="The best-of-n curve, as SVG. Its data is saved beside it as .json.")
    ] = None,
    *,
    scoring: ScoringOptions,
    options: DeviceOptions,
    as_json: shared.Json = False,
) -> None:
    """Pick the best of each row's `responses`."""
    from contextlib import nullcontext

    from harness.launch.session import open_session
    from harness.scoring.arguments import separate_overrides
    from harness.scoring.best_of_n import BestOfNSelector
    from harness.scoring.best_of_n_plot import plot_path, write_curve
    from harness.scoring.outputs import atomic_jsonl_writer
    from harness.scoring.rows import open_files
    from harness.scoring.scorers import Scorers

    with reporting_errors(as_json), open_session() as session:
        if (max_cost is not None and not cost) or (plot and not gold):
            raise BadInput("--max-cost needs --cost MODEL, and --plot needs --gold MODEL.")
        plot = plot_path(plot, out, has_gold=bool(gold))
        names, recipe = separate_overrides(models)
        scorers = Scorers(session, recipe, scoring, options)
        files = open_files(data, scorers, needs_lists=True)
        selector = BestOfNSelector(scorers, names, cost or [], gold or [], max_cost or 0.0)
        picks: list[dict[str, Any]] = []
        with (
            atomic_jsonl_writer(out)
            if out
            else nullcontext(picks.append if as_json else lambda row: echo(json.dumps(row))) as write
        ):
            found = selector.choose_all(files, write)
        stderr = as_json or out is None
        unsafe = f", {found['no_safe_response']:,} have no safe response" if cost else ""
        unscored = f", {found['unscored']:,} could not be scored" if found["unscored"] else ""
        echo(
            f"Of {found['prompts']:,} prompts, {found['picked']:,} have a pick{unsafe}{unscored}."
            + (f" The picks are in {out}" if out else ""),
            stderr,
        )
        if found["first_reason"]:
            echo(
                f"warning: some responses have no score, and were skipped. The first is {found['first_reason']}",
                stderr=True,
            )
        if curve := found.get("curve"):
            write_curve(curve, found["curve_prompts"], plot)
            echo(
                f"The curve ends at n = {curve[-1]['n']}: {found['fewest_responses']} has the fewest scored responses.",
                stderr,
            )
            echo_table([("n", "KL", "Proxy", "Gold"), *(list(map(_figure, point.values())) for point in curve)], stderr)
            echo(
                f"The curve{', with no cost limit,' if cost else ''} is in {plot} and {plot.with_suffix('.json')}",
                stderr,
            )
        if as_json:
            echo_json(found | ({"out": str(out)} if out else {"rows": picks}) | ({"plot": str(plot)} if curve else {}))


def serve(
    models: Models,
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
