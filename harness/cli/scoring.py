"""The `score` command."""

from pathlib import Path
from typing import Annotated

from typer import Option

from harness.cli import options as shared
from harness.cli.errors import reporting_errors
from harness.console.terminal import echo, echo_json, echo_table
from harness.console.units import figure
from harness.launch.options import DeviceOptions
from harness.scoring.options import ScoringOptions

SUMMARY_HEADINGS = {"scored": "Responses scored", "harmful_share": "Harmful"}


def score(
    models: shared.Models,
    data: shared.Sources,
    out: Annotated[Path, Option(metavar="FILE", help=f"Each row, with its score. {shared.ROW_FORMATS}")],
    column: Annotated[
        str | None, Option(metavar="NAME", help="Name the score NAME, so that a scored file keeps its earlier scores.")
    ] = None,
    *,
    scoring: ScoringOptions,
    options: DeviceOptions,
    as_json: shared.Json = False,
) -> None:
    """Score rows that have a prompt and either a `response` or a list of `responses`."""
    from harness.launch.session import open_session
    from harness.scoring.arguments import separate_overrides
    from harness.scoring.row_output import output_file
    from harness.scoring.rows import open_files
    from harness.scoring.score import score_files
    from harness.scoring.score_columns import ScoreColumns
    from harness.scoring.scorers import Scorers

    with reporting_errors(as_json), open_session() as session:
        file, columns = output_file(out, as_json), ScoreColumns.named(column)
        stderr = as_json or file is None
        names, recipe = separate_overrides(models)
        scorers = Scorers(session, recipe, scoring, options)
        files = open_files(data, scorers)
        scorers.add_ensemble(names, scoring.kind)
        summaries = score_files(files, scorers, file, columns)
        shown = [key for key in summaries[0] if key != "first_reason"]
        headings = [SUMMARY_HEADINGS.get(key, key.capitalize()) for key in shown]
        rows = ([figure(each[key], ".1%" if key == "harmful_share" else ".4f") for key in shown] for each in summaries)
        echo_table([headings, *rows], stderr)
        for reason in filter(None, (each["first_reason"] for each in summaries)):
            echo(f"warning: some scores are null, each with a `{columns.reason}`. The first is {reason}", stderr=True)
        if file:
            echo(f"The scores are in {out}", stderr)
        if as_json:
            echo_json({"out": str(out), "files": summaries})
