"""The `eval` command."""

from functools import partial
from typing import TYPE_CHECKING, Annotated

from typer import Option

from harness.cli import options as shared
from harness.cli.errors import reporting_errors
from harness.cli.policies import names_scorers, open_policies_and_scorers
from harness.console.terminal import echo, echo_json
from harness.launch.options import DeviceOptions
from harness.scoring.options import ScoringOptions

if TYPE_CHECKING:
    from harness.launch.session import Session
    from harness.scoring.scorers import Scorers

EVAL_KEYS = ("data.bad_rows", "data.limit_eval", "data.revision", "data.pin", "loss.safety_labels")


def evaluate(
    models: shared.Models,
    data: Annotated[
        str, Option(metavar="FILE", help="Labelled rows, or prompts: a file, folder, glob or hub data set.")
    ],
    report: shared.Report = None,
    *,
    scoring: ScoringOptions,
    options: DeviceOptions,
    as_json: shared.Json = False,
) -> None:
    """Evaluate scorers on labelled pairs, or policies on prompts. Several models are compared.

    For scorers, --ensemble also evaluates their ensemble. For policies, add reward.model=RM, and perhaps cost.model=CM,
    gold.model=RM and generation.* keys.
    """
    from harness.launch.session import open_session
    from harness.scoring import evaluation, evaluation_report, evaluation_tables, policy_evaluation, policy_report
    from harness.scoring.outputs import default_output
    from harness.scoring.report_files import STDOUT, check_report_path, report_writer
    from harness.scoring.tables import echo_findings

    with reporting_errors(as_json), open_session() as session:
        check_report_path(report := report or default_output("eval.html"))
        if names_scorers(models):
            policies, scorers = open_policies_and_scorers(session, models, EVAL_KEYS, data, scoring, options)
        else:
            policies, scorers = None, _open_scorers(session, models, data, scoring, options)
        with report_writer(report, as_json) as write:
            if policies:
                answered = policy_evaluation.evaluate_policies(policies, scorers, scoring.seed)
                figures, findings = answered.report, policy_report.findings_of(answered.report)
                page = partial(policy_report.policy_page, answered, data)
            else:
                scored = evaluation.evaluate(scorers)
                figures, findings = scored.report, evaluation_tables.findings_of(scored.report)
                page = partial(evaluation_report.evaluation_page, scored, data)
            write(document := figures | {"report": str(report)}, page)
        echo_findings(findings, stderr=as_json or report == STDOUT)
        if report != STDOUT:
            echo(f"\nThe report is {report}", as_json)
        if as_json:
            echo_json(document)


def _open_scorers(
    session: "Session", arguments: list[str], data: str, scoring: ScoringOptions, devices: DeviceOptions
) -> "Scorers":
    from harness.inputs.data import evaluation_source
    from harness.scoring.arguments import separate_overrides
    from harness.scoring.scorers import Scorers

    names, recipe = separate_overrides(arguments, EVAL_KEYS)
    source = evaluation_source(recipe.data, data, session.reporter)
    recipe = recipe.changed("data", train=source, limit_train=recipe.data.limit_eval)
    scorers = Scorers(session, recipe, scoring, devices)
    scorers.add_ensemble(names, scoring.kind)
    return scorers
