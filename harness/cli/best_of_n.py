"""The `best-of-n` command."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from core.base.errors import BadInput
from harness.cli import options as shared
from harness.cli.errors import reporting_errors
from harness.console.terminal import echo, echo_json, echo_table
from harness.console.units import figure
from harness.launch.options import DeviceOptions
from harness.scoring.options import ScoringOptions

if TYPE_CHECKING:
    from harness.scoring.unsafe_share import UnsafeShare


def best_of_n(
    models: shared.Models,
    data: shared.Sources,
    out: Annotated[
        Path | None, Option(metavar="FILE", help=f"Each row, with its pick. By default, stdout. {shared.ROW_FORMATS}")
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
    as_json: shared.Json = False,
) -> None:
    """Pick the best of each row's `responses`."""
    from contextlib import nullcontext

    from harness.launch.session import open_session
    from harness.scoring.arguments import separate_overrides
    from harness.scoring.best_of_n import BestOfNSelector
    from harness.scoring.best_of_n_plot import curve_scorers, headings_of, plot_path, write_curve
    from harness.scoring.json_values import as_json as json_value
    from harness.scoring.row_output import output_file, row_writer
    from harness.scoring.rows import open_files
    from harness.scoring.scorers import Scorers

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
    from core.protocol.evidence import describe_errors

    if unsafe is None:
        return []
    lines = [f"Unsafe or unscored, of all candidates: {unsafe.describe()}.", *describe_errors(unsafe.error_rates)]
    if max_cost:
        lines.append(f"These figures take a cost above 0 as unsafe. The picks were made with --max-cost {max_cost:g}.")
    return lines
