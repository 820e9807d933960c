"""The `eval` and `generate` commands."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from core.base.errors import BadInput
from core.kinds import GENERATING
from harness.cli import options
from harness.cli.errors import reporting_errors
from harness.launch.options import DeviceOptions, ModelOptions, ScoringOptions
from harness.report.terminal import echo, echo_json

# The `generate` command, and what `eval` does with policies.


if TYPE_CHECKING:
    from harness.inference.launching import Policies, Scorers
    from harness.launch.session import Session

GENERATION_KEYS = ("generation.", "compute.cache_tokens", "model.image_splitting")
SCORER_KEYS = ("reward.", "cost.model", "cost.ensemble", "gold.model")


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
    from harness.inference.arguments import separate_overrides
    from harness.inference.generate import generate_files
    from harness.inference.launching import Policies
    from harness.inference.row_output import output_file
    from harness.inference.rows import open_files
    from harness.launch.session import open_session
    from harness.report.terminal import plural

    with reporting_errors(as_json), open_session() as session:
        file = output_file(out, as_json)
        stderr = as_json or file is None
        names, recipe = separate_overrides(policy, GENERATION_KEYS)
        if len(names) > 1:
            raise BadInput(f"`generate` takes one policy, and {len(names)} are named.", "`eval` compares several.")
        policies = Policies(session, recipe, loading, options)
        files = open_files(data, policies, GENERATING)
        policies.add(names[0])
        found = generate_files(files, policies, seed, file)
        answered = plural(found["rows"] - found["unanswered"], "prompt")
        echo(
            f"{plural(found['responses'], 'response')} to {answered}, of {found['response_tokens']:.1f} tokens on "
            f"average. Cut off by the limit on tokens: {found['cut_off']:,}.",
            stderr,
        )
        if found["unanswered"]:
            rows = plural(found["unanswered"], "row")
            echo(
                f"warning: `responses` is null in {rows}, with a `reason`. The first is {found['first_reason']}",
                stderr=True,
            )
        if file:
            echo(f"The responses are in {out}", stderr)
        if as_json:
            echo_json({"out": str(out), **found})


def names_scorers(arguments: list[str]) -> bool:
    """Whether `eval` was given keys that only the evaluation of policies has."""
    return any(
        each.startswith(("generation.", *SCORER_KEYS)) and "=" in each and not Path(each).exists() for each in arguments
    )


def open_policies_and_scorers(
    session: "Session",
    arguments: list[str],
    keys: tuple[str, ...],
    data: str,
    scoring: ScoringOptions,
    devices: DeviceOptions,
) -> tuple["Policies", "Scorers"]:
    from core.recipe.schema import ModelSection
    from harness.inference.arguments import separate_overrides
    from harness.inference.launching import Policies, Scorers
    from harness.inputs.data import evaluation_source
    from harness.inputs.scorers import ensemble_for_role, members_of, named_scorers, with_members

    names, recipe = separate_overrides(arguments, (*keys, *GENERATION_KEYS, *SCORER_KEYS))
    if not named_scorers(recipe):
        raise BadInput("nothing is named to score the responses.", "Add reward.model=RM, and perhaps cost.model=CM.")
    if (
        scoring.ensemble
        or scoring.normalize
        or scoring.kind
        or scoring.uncertainty_weight != ScoringOptions.uncertainty_weight
    ):
        raise BadInput(
            "--ensemble, --uncertainty-weight, --normalize and --kind describe scorers that are named as MODEL.",
            "With policies, use reward.ensemble, reward.uncertainty_weight and reward.normalize.",
        )
    source = evaluation_source(recipe.data, data, session.reporter)
    recipe = with_members(recipe).changed("data", train=source, limit_train=recipe.data.limit_eval)
    policies = Policies(session, recipe, scoring, devices)
    # The other model.* keys, and data.max_length, are the policies' alone.
    for_scorers = policies.recipe.model_copy(update={"model": ModelSection(stack=recipe.model.stack)})
    scorers = Scorers(session, for_scorers.changed("data", max_length=2**30), scoring, devices)
    for name in (each for given in names for each in members_of(given)):
        policies.add(name)
    scorers.ensembles = [
        ensemble_for_role(role, recipe, scoring.seed, session.reporter) for role in named_scorers(recipe)
    ]
    return policies, scorers


if TYPE_CHECKING:
    from harness.inference.launching import Scorers
    from harness.launch.session import Session

EVAL_KEYS = ("data.bad_rows", "data.limit_eval", "data.revision", "data.pin", "loss.safety_labels")


def evaluate(
    models: options.Models,
    data: Annotated[
        str, Option(metavar="FILE", help="Labelled rows, or prompts: a file, folder, glob or hub data set.")
    ],
    report: options.Report = None,
    *,
    scoring: ScoringOptions,
    options: DeviceOptions,
    as_json: options.Json = False,
) -> None:
    """Evaluate scorers on labelled pairs, or policies on prompts. Several models are compared.

    For scorers, --ensemble also evaluates their ensemble. For policies, add reward.model=RM, and perhaps cost.model=CM,
    gold.model=RM and generation.* keys.
    """
    from harness.evaluation import policy_report, scorer_report
    from harness.evaluation.policies import evaluate_policies
    from harness.evaluation.scorers import evaluate_scorers
    from harness.host.outputs import STDOUT, check_report_path, default_output, report_writer
    from harness.launch.session import open_session
    from harness.report.tables import echo_findings

    with reporting_errors(as_json), open_session() as session:
        check_report_path(report := report or default_output("eval.html"))
        if names_scorers(models):
            policies, scorers = open_policies_and_scorers(session, models, EVAL_KEYS, data, scoring, options)
        else:
            policies, scorers = None, _open_scorers(session, models, data, scoring, options)
        with report_writer(report, as_json) as write:
            if policies:
                answered = evaluate_policies(policies, scorers, scoring.seed)
                figures, findings = answered.report, policy_report.findings_of(answered.report)
                page = partial(policy_report.policy_page, answered, data)
            else:
                scored = evaluate_scorers(scorers)
                figures, findings = scored.report, scorer_report.findings_of(scored.report)
                page = partial(scorer_report.evaluation_page, scored, data)
            write(document := figures | {"report": str(report)}, page)
        echo_findings(findings, stderr=as_json or report == STDOUT)
        if report != STDOUT:
            echo(f"\nThe report is {report}", as_json)
        if as_json:
            echo_json(document)


def _open_scorers(
    session: "Session", arguments: list[str], data: str, scoring: ScoringOptions, devices: DeviceOptions
) -> "Scorers":
    from harness.inference.arguments import separate_overrides
    from harness.inference.launching import Scorers
    from harness.inputs.data import evaluation_source

    names, recipe = separate_overrides(arguments, EVAL_KEYS)
    source = evaluation_source(recipe.data, data, session.reporter)
    recipe = recipe.changed("data", train=source, limit_train=recipe.data.limit_eval)
    scorers = Scorers(session, recipe, scoring, devices)
    scorers.add_ensemble(names, scoring.kind)
    return scorers
