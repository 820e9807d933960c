"""The `eval` command."""

from pathlib import Path
from typing import Annotated

from typer import Option

from harness.cli import options as shared
from harness.cli.errors import reporting_errors
from harness.cli.policies import evaluate_policies, names_scorers
from harness.console.terminal import echo, echo_json, echo_table
from harness.launch.options import DeviceOptions
from harness.scoring.options import ScoringOptions

EVAL_KEYS = ("data.bad_rows", "data.limit_eval", "data.revision", "data.pin", "loss.safety_labels")


def evaluate(
    models: shared.Models,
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
