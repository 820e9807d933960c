"""The `compare` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from harness.cli import options as shared
from harness.cli.errors import reporting_errors
from harness.console.terminal import echo, echo_json, table_lines
from harness.console.units import plural


def compare(
    folders: Annotated[
        list[Path], Argument(metavar="RUN...", help="Run folders. A folder of runs stands for them all.")
    ],
    report: Annotated[
        Path | None, Option("--report", "--out", metavar="FILE", help="The HTML page. By default, in runs/.")
    ] = None,
    as_json: shared.Json = False,
) -> None:
    """Show which settings won. It gives the keys that differ, means over seeds, and differences from the best."""
    from harness.commands.compare import comparison as comparing
    from harness.commands.compare.page import comparison_page
    from harness.commands.compare.tables import sections_of
    from harness.scoring.outputs import atomic_text_writer, default_output, refuse_existing_file

    with reporting_errors(as_json):
        refuse_existing_file(report := report or default_output("compare.html"))
        found = comparing.compare(folders)
        with atomic_text_writer(report) as page:
            page.write(comparison_page(found))
        for each in sections_of(found.report):
            parts = [
                [*filter(None, [each.warning]), *each.answer],
                table_lines(each.settings),
                table_lines(each.runs),
                each.notes,
            ]
            echo("\n\n".join("\n".join(lines) for lines in parts if lines) + "\n", as_json)
        if count := len(found.report["not_begun"]):
            echo(f"warning: this leaves out {plural(count, 'planned run')}, not yet begun.", stderr=True)
        echo(f"The report is {report}", as_json)
        if as_json:
            echo_json(found.report | {"report": str(report)})
