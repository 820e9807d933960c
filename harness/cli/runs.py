"""The `runs`, `logs` and `stop` commands."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from core.base.errors import BadInput, Interrupted
from harness.cli import options as shared
from harness.cli.errors import reporting_errors
from harness.console.terminal import PlainReporter, echo, echo_json, echo_table, short_path
from harness.console.units import byte_size, duration

if TYPE_CHECKING:
    from harness.commands.listing import ListedRun


def runs(
    folder: Annotated[
        Path | None, Argument(metavar="FOLDER", help="By default runs/, plus every run that you started elsewhere.")
    ] = None,
    kind: Annotated[list[shared.KindName] | None, Option(help="Only runs of this kind. Can be repeated.")] = None,
    status: Annotated[
        list[str] | None, Option(metavar="WORD", help="Only runs with this status, such as running. Can be repeated.")
    ] = None,
    model: Annotated[str, Option(metavar="TEXT", help="Only runs with this in their base model's name.")] = "",
    data: Annotated[str, Option(metavar="TEXT", help="Only runs with this in their data's name.")] = "",
    sort: Annotated[
        Literal["started", "name", "result", "best", "size", "left"], Option(help="The column to sort by.")
    ] = "started",
    as_json: shared.Json = False,
) -> None:
    """List runs, with their status, results, size and time left."""
    from harness.commands.listing import Filters, list_runs
    from harness.provenance.run_index import known_runs, runs_under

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
    from harness.receipts.evaluations import headline_text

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
    folder: shared.RunArgument,
    follow: Annotated[bool, Option("--follow", "-f", help="Go on showing it until the run ends.")] = False,
    lines: Annotated[
        int | None, Option("--lines", "-n", min=0, metavar="N", help="Start with the last N lines.")
    ] = None,
    shows_all: Annotated[bool, Option("--all", help="Also show what DeepSpeed prints as it starts.")] = False,
) -> None:
    """Show a run's log, with its progress and summary. Ctrl-C leaves the run running."""
    from harness.commands.logs import log_lines

    with reporting_errors():
        try:
            for line in log_lines(folder, follow, lines, shows_all):
                echo(line)
        except KeyboardInterrupt:  # it is how following ends, so it is no error to print
            raise SystemExit(Interrupted.exit_code) from None


def stop(folder: shared.RunArgument) -> None:
    """Ask a run or a sweep to save a checkpoint and stop, and wait for it to exit."""
    import shlex

    from harness.commands.stop import stop_run, stop_sweep
    from harness.provenance.run_index import find_run
    from harness.provenance.run_state import describe_stop, state_of
    from harness.receipts.sweep import sweep_at
    from harness.training.sweep.summary import summary_lines

    with reporting_errors():
        if sweep := sweep_at(folder):
            if not stop_sweep(sweep, PlainReporter()):
                echo(f"{short_path(sweep.root)} is not running.")
            echo("\n".join(summary_lines(sweep)))
            return
        run = find_run(folder)
        was_alive = stop_run(run, PlainReporter())
        status = state_of(run).status
        if was_alive and status != "finished":
            echo(f"{describe_stop(run)} To resume: scorewright resume {shlex.quote(short_path(run.root))}")
        else:
            echo(f"{short_path(run.root)} is not running. Its status is: {status}.")
