"""The `runs`, `logs`, `stop`, `clean` and `compare` commands."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from core.base.errors import Interrupted
from core.kinds import KINDS
from harness.cli import options
from harness.cli.errors import print_result, reporting_errors
from harness.report.terminal import PlainReporter, echo


def runs(
    folder: Annotated[
        Path | None, Argument(metavar="FOLDER", help="By default runs/, plus every run that you started elsewhere.")
    ] = None,
    kind: Annotated[list[options.KindName] | None, Option(help="Only runs of this kind. Can be repeated.")] = None,
    status: Annotated[
        list[str] | None, Option(metavar="WORD", help="Only runs with this status, such as running. Can be repeated.")
    ] = None,
    model: Annotated[str, Option(metavar="TEXT", help="Only runs with this in their base model's name.")] = "",
    data: Annotated[str, Option(metavar="TEXT", help="Only runs with this in their data's name.")] = "",
    sort: Annotated[
        Literal["started", "name", "result", "best", "size", "left"], Option(help="The column to sort by.")
    ] = "started",
    as_json: options.Json = False,
) -> None:
    """List runs, with their status, results, size and time left."""
    from harness.commands.runs import Filters, report_runs

    with reporting_errors(as_json):
        filters = Filters([KINDS[each] for each in kind or ()], status or [], model, data)
        print_result(report_runs(folder, filters, sort, as_json), as_json)


def logs(
    folder: options.RunArgument,
    follow: Annotated[bool, Option("--follow", "-f", help="Go on showing it until the run ends.")] = False,
    lines: Annotated[
        int | None, Option("--lines", "-n", min=0, metavar="N", help="Start with the last N lines.")
    ] = None,
    shows_all: Annotated[bool, Option("--all", help="Also show what DeepSpeed prints as it starts.")] = False,
) -> None:
    """Show a run's log, with its progress and summary. Ctrl-C leaves the run running."""
    from harness.commands.runs import log_lines

    with reporting_errors():
        try:
            for line in log_lines(folder, follow, lines, shows_all):
                echo(line)
        except KeyboardInterrupt:  # it is how following ends, so it is no error to print
            raise SystemExit(Interrupted.exit_code) from None


def stop(folder: options.RunArgument) -> None:
    """Ask a run or a sweep to save a checkpoint and stop, and wait for it to exit."""
    from harness.commands.runs import stop_folder

    with reporting_errors():
        print_result(stop_folder(folder, PlainReporter()))


def clean(
    folders: Annotated[
        list[Path] | None,
        Argument(metavar="RUN...", help="Runs, or folders of runs. By default, your runs under the current folder."),
    ] = None,
    yes: Annotated[bool, Option("--yes", "-y", help="Delete without asking.")] = False,
    as_json: options.Json = False,
) -> None:
    """Free the checkpoints that runs no longer need. It asks first, and leaves live runs, models and receipts."""
    from harness.commands.clean import clean_runs

    with reporting_errors(as_json):
        print_result(clean_runs(folders or [], yes, PlainReporter(), as_json), as_json)


def compare(
    folders: Annotated[
        list[Path], Argument(metavar="RUN...", help="Run folders. A folder of runs stands for them all.")
    ],
    report: options.ReportFile = None,
    as_json: options.Json = False,
) -> None:
    """Show which settings won. It gives the keys that differ, means over seeds, and differences from the best."""
    from harness.commands.comparison_report import report_comparison

    with reporting_errors(as_json):
        print_result(report_comparison(folders, report, as_json), as_json)
