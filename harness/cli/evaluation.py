"""The `eval` and `generate` commands."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from harness.cli import options
from harness.cli.errors import print_result, reporting_errors
from harness.launch.options import DeviceOptions, ModelOptions, ScoringOptions


def generate(
    policy: Annotated[
        list[str],
        Argument(
            metavar="POLICY",
            help="A run folder, a model or adapter folder or a hub id, and any keys, such as generation.responses=8.",
        ),
    ],
    data: options.Sources,
    out: Annotated[Path, Option(metavar="FILE", help=f"Each row, with its responses. {options.ROW_FORMATS}")],
    seed: Annotated[int, Option(metavar="N", help="The seed of the responses' random streams.")] = 0,
    *,
    loading: ModelOptions,
    options: DeviceOptions,
    as_json: options.Json = False,
) -> None:
    """Generate responses to the prompts of any data file."""
    from harness.inference.generate import generate_responses

    with reporting_errors(as_json):
        print_result(generate_responses(policy, data, out, seed, loading, options, as_json), as_json)


def evaluate(
    models: options.Models,
    data: Annotated[
        str, Option(metavar="FILE", help="Labelled rows, or prompts: a file, folder, glob or hub data set.")
    ],
    report: options.ReportFile = None,
    *,
    scoring: ScoringOptions,
    options: DeviceOptions,
    as_json: options.Json = False,
) -> None:
    """Evaluate scorers on labelled pairs, or policies on prompts. Several models are compared.

    For scorers, --ensemble also evaluates their ensemble. For policies, add reward.model=RM, and perhaps cost.model=CM,
    gold.model=RM and generation.* keys.
    """
    from harness.evaluation.evaluate import evaluate_models

    with reporting_errors(as_json):
        print_result(evaluate_models(models, data, report, scoring, options, as_json), as_json, follows_progress=True)
