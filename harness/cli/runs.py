"""The `runs` and `stop` commands."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from core.base.errors import BadInput
from harness.cli import options as shared
from harness.cli.errors import reporting_errors
from harness.console.terminal import echo, echo_json, echo_table


def runs(
    folder: Annotated[
        Path | None, Argument(metavar="FOLDER", help="By default runs/, plus every run that you started elsewhere.")
    ] = None,
    as_json: shared.Json = False,
) -> None:
    """List runs and their current status."""
    from dataclasses import asdict

    from harness.console.terminal import short_path
    from harness.provenance.run_index import list_runs

    with reporting_errors(as_json):
        if folder and not folder.is_dir():
            raise BadInput(f"there is no folder {folder}.")
        states = list_runs(folder)
        rows = [
            (
                short_path(Path(state.run)),
                state.kind or "-",
                state.status,
                f"{state.steps_done}/{state.steps_planned or '?'}",
                state.checkpoint or "-",
                "-" if state.accuracy is None else f"{state.accuracy:.1%}",
                state.started or "-",
            )
            for state in states
        ]
        for problem in filter(None, (state.problem for state in states)):
            echo(f"warning: {problem}", stderr=True)
        if as_json:
            echo_json([asdict(state) for state in states])
        elif rows:
            echo_table([("Run", "Kind", "Status", "Step", "Checkpoint", "Accuracy", "Started"), *rows])
        else:
            echo("There are no runs yet. `scorewright train rm` makes one.")


def stop(folder: shared.RunArgument) -> None:
    """Ask a run to save a checkpoint and stop, and wait for it to exit."""
    import shlex

    from harness.commands.stop import stop_run
    from harness.console.terminal import PlainReporter, short_path
    from harness.provenance.run_index import find_run
    from harness.provenance.run_state import describe_stop, state_of

    with reporting_errors():
        run = find_run(folder)
        was_alive = stop_run(run, PlainReporter())
        status = state_of(run).status
        if was_alive and status != "finished":
            echo(f"{describe_stop(run)} To resume: scorewright resume {shlex.quote(short_path(run.root))}")
        else:
            echo(f"{short_path(run.root)} is not running. Its status is: {status}.")
