"""The `diff` command."""

import re
from pathlib import Path
from typing import Annotated

from typer import Argument

from core.base.errors import RunFailed, listing
from harness.cli import options as shared
from harness.cli.errors import reporting_errors
from harness.console.terminal import echo, echo_json


def diff(
    first: Annotated[Path, Argument(metavar="RUN")],
    second: Annotated[Path, Argument(metavar="RUN")],
    as_json: shared.Json = False,
) -> None:
    """Compare two runs: their inputs, environments, updates and results."""
    from harness.provenance import diff as diffing
    from harness.provenance.run_index import find_receipt_folder

    with reporting_errors(as_json):
        found = diffing.diff(find_receipt_folder(first), find_receipt_folder(second))
        for section in (
            "recipe",
            "data",
            "base_model",
            "scorers",
            "environment",
            "hardware",
            "updates",
            "results",
            "weights",
        ):
            title = section.replace("_", " ").capitalize()
            if section == "updates":
                diverged, compared = found["first_difference"], found["steps_compared"]
                same = f"the same in the {compared:,} shared steps" if compared else "not compared, as a run has none"
                how = (
                    diverged
                    and f"the first difference is at step {diverged['step']:,}, in {diffing.PARTS[diverged['part']]}"
                )
                echo(f"{title}: {how or same}", as_json)
            elif section != "scorers" or found[section]:
                changes = [f"  {name}: {_brief(a)} -> {_brief(b)}" for name, (a, b) in found[section].items()]
                echo(f"{title}:\n{listing(changes, 30)}" if changes else f"{title}: the same", as_json)
        if as_json:
            echo_json(found)
        if not found["same"]:
            raise SystemExit(RunFailed.exit_code)


def _brief(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.10g}"
    return "none" if value is None else re.sub(r"\b([0-9a-f]{12})[0-9a-f]{52}\b", r"\1", str(value))
