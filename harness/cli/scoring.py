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

HEADINGS = {
    "file": "File",
    "rows": "Rows",
    "scored": "Responses scored",
    "unscored": "Unscored",
    "mean": "Mean",
    "std": "Std",
}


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
    from core.protocol.evidence import describe_errors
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
