"""The `clean` command."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from harness.cli import options as shared
from harness.cli.errors import reporting_errors
from harness.console.terminal import PlainReporter, echo, echo_json, echo_table, short_path
from harness.console.units import byte_size, plural


def clean(
    folders: Annotated[
        list[Path] | None,
        Argument(metavar="RUN...", help="Runs, or folders of runs. By default, your runs under the current folder."),
    ] = None,
    yes: Annotated[bool, Option("--yes", "-y", help="Delete without asking.")] = False,
    as_json: shared.Json = False,
) -> None:
    """Free the checkpoints that runs no longer need. It asks first, and leaves live runs, models and receipts."""
    from harness.commands import clean as cleaning
    from harness.host.paths import RUNS
    from harness.provenance.run_index import known_runs, named_runs, runs_under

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
