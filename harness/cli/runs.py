"""The `runs`, `logs`, `stop`, `clean` and `compare` commands."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from core.base.errors import BadInput, Interrupted
from harness.cli import options
from harness.cli.errors import reporting_errors
from harness.report.terminal import PlainReporter, byte_size, duration, echo, echo_json, echo_table, plural, short_path

if TYPE_CHECKING:
    from harness.commands.runs import ListedRun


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
    from harness.commands.runs import Filters, list_runs
    from harness.provenance.runs import known_runs, runs_under

    with reporting_errors(as_json):
        if folder and not folder.is_dir():
            raise BadInput(f"there is no folder {folder}.")
        found = runs_under(folder) if folder else known_runs()
        listed = list_runs(found, Filters([each.value for each in kind or ()], status or [], model, data), sort)
        for problem in filter(None, (each.state.problem for each in listed)):
            echo(f"warning: {problem}", stderr=True)
        if as_json:
            echo_json([each.as_json() for each in listed])
        elif rows := list(map(_cells, listed)):
            shown = [name for name in rows[0] if any(row[name] for row in rows)]
            echo_table([shown, *([row[name] or "-" for name in shown] for row in rows)])
        else:
            echo("No run matches." if found else "There are no runs yet. `scorewright train rm` makes one.")


def _cells(run: "ListedRun") -> dict[str, object]:
    from harness.receipts.measurements import headline_text

    state, best = run.state, run.best.evaluation if run.best and run.best.is_earlier else None
    return {
        "Run": short_path(Path(state.run)),
        "Kind": state.kind,
        "Status": state.status,
        "Step": state.started and f"{state.steps_done}/{state.steps_planned or '?'}",
        "Left": run.seconds_left is not None and duration(run.seconds_left),
        "Checkpoint": state.checkpoint,
        "Result": run.last and headline_text(run.last) + f" at {run.last.step}" * (run.last.step != state.steps_done),
        "Best": best and f"{headline_text(best)} at {best.step}",
        "Model": run.model,
        "Data": run.data,
        "Size": run.bytes and byte_size(run.bytes),
        "Started": state.started,
    }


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
    import shlex

    from harness.commands.runs import stop_supervisor
    from harness.provenance.runs import describe_stop, find_run, state_of
    from harness.receipts.sweep import sweep_at
    from harness.sweep.messages import summary_lines

    with reporting_errors():
        if sweep := sweep_at(folder):
            if not stop_supervisor(sweep, PlainReporter()):
                echo(f"{short_path(sweep.root)} is not running.")
            echo("\n".join(summary_lines(sweep)))
            return
        run = find_run(folder)
        was_alive = stop_supervisor(run, PlainReporter())
        status = state_of(run).status
        if was_alive and status != "finished":
            echo(f"{describe_stop(run)} To resume: scorewright resume {shlex.quote(short_path(run.root))}")
        else:
            echo(f"{short_path(run.root)} is not running. Its status is: {status}.")


def clean(
    folders: Annotated[
        list[Path] | None,
        Argument(metavar="RUN...", help="Runs, or folders of runs. By default, your runs under the current folder."),
    ] = None,
    yes: Annotated[bool, Option("--yes", "-y", help="Delete without asking.")] = False,
    as_json: options.Json = False,
) -> None:
    """Free the checkpoints that runs no longer need. It asks first, and leaves live runs, models and receipts."""
    from harness.commands import clean as cleaning
    from harness.host.paths import RUNS
    from harness.provenance.runs import known_runs, named_runs, runs_under

    with reporting_errors(as_json):
        runs = named_runs(folders) if folders else known_runs()
        if not folders:
            here = {*runs_under(RUNS), *(run for run in runs if run.root.is_relative_to(Path.cwd()))}
            if len(here) < len(runs):
                echo(f"Not looked at: {plural(len(runs) - len(here), 'run')} outside this folder.", stderr=True)
            runs = [run for run in runs if run in here]
        plans = [cleaning.plan_cleaning(run, PlainReporter()) for run in runs]
        items = [item for plan in plans for item in plan.items]
        rows = [
            ("delete" if each.is_freed else "keep", short_path(each.path), byte_size(each.bytes), each.reason)
            for each in items
        ]
        echo_table(sorted(rows, key=lambda row: row[0] == "delete"), as_json)
        size, freed = sum(each.bytes for each in items if each.is_freed), 0
        if not any(each.is_freed for each in items):
            echo("There is nothing to free.", as_json)
        elif yes or _is_confirmed(f"This would free {byte_size(size)}. Delete them? [y/N] "):
            freed = sum(map(cleaning.clean, plans))
            echo(f"Freed {byte_size(freed)}.", as_json)
        else:
            echo("Nothing was deleted. Add --yes to delete without being asked.", as_json)
        if as_json:
            listed = [
                {"path": str(each.path), "bytes": each.bytes, "reason": each.reason, "delete": each.is_freed}
                for each in items
            ]
            echo_json({"items": listed, "bytes": size, "freed_bytes": freed})


def _is_confirmed(question: str) -> bool:
    print(question, end="", file=sys.stderr, flush=True)
    answer = sys.stdin.readline()
    if not (answer and sys.stdin.isatty()):
        echo("", stderr=True)
    return answer.strip().lower() in ("y", "yes")


def compare(
    folders: Annotated[
        list[Path], Argument(metavar="RUN...", help="Run folders. A folder of runs stands for them all.")
    ],
    report: options.Report = None,
    as_json: options.Json = False,
) -> None:
    """Show which settings won. It gives the keys that differ, means over seeds, and differences from the best."""
    from harness.commands import comparison as comparing
    from harness.commands.comparison_report import comparison_page, sections_of
    from harness.host.outputs import STDOUT, check_report_path, default_output, report_writer
    from harness.report.tables import echo_in_blocks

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
