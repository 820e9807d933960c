"""The `compare` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from harness.cli import options as shared
from harness.cli.errors import reporting_errors
from harness.console.terminal import echo, echo_json
from harness.console.units import plural


def compare(
    folders: Annotated[
        list[Path], Argument(metavar="RUN...", help="Run folders. A folder of runs stands for them all.")
    ],
    report: shared.Report = None,
    as_json: shared.Json = False,
) -> None:
    """Show which settings won. It gives the keys that differ, means over seeds, and differences from the best."""
    from harness.commands.compare import comparison as comparing
    from harness.commands.compare.page import comparison_page
    from harness.commands.compare.tables import sections_of
    from harness.scoring.outputs import default_output
    from harness.scoring.report_files import STDOUT, check_report_path, report_writer
    from harness.scoring.tables import echo_in_blocks

    with reporting_errors(as_json):
        check_report_path(report := report or default_output("compare.html"))
        found, stderr = comparing.compare(folders), as_json or report == STDOUT
        with report_writer(report, as_json) as write:
            write(document := found.report | {"report": str(report)}, lambda: comparison_page(found))
        for each in sections_of(found.report):
            echo("\n".join([*filter(None, [each.warning]), *each.answer]), stderr)
            for table in each.tables.values():
                echo_in_blocks(table, stderr, gap=True)
            echo("\n".join(["", *each.notes, *([""] if each.notes else [])]), stderr)
        if count := len(found.report["not_begun"]):
            echo(f"warning: this leaves out {plural(count, 'planned run')}, not yet begun.", stderr=True)
        if report != STDOUT:
            echo(f"The report is {report}", as_json)
        if as_json:
            echo_json(document)
