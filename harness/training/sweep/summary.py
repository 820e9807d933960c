"""The table that a sweep ends with, for the terminal and sweep.log."""

import shlex

from harness.console.terminal import short_path, table_lines
from harness.provenance.run_state import state_of
from harness.receipts.evaluations import headline_text, read_history
from harness.receipts.sweep import SweepFolder, SweepPlan


def summary_lines(sweep: SweepFolder) -> list[str]:
    plan, here = SweepPlan.read(sweep.plan), shlex.quote(short_path(sweep.root))
    rows = []
    for run in sweep.runs():
        status, history = state_of(run).status, read_history(run)
        rows.append(
            (
                short_path(run.root),
                "planned" if status == "queued" else status,
                headline_text(history[-1]) if history else "-",
            )
        )
    lines = [*table_lines([("Run", "Status", "Result"), *rows]), ""]
    if not (is_finished := all(status == "finished" for _, status, _ in rows)):
        lines.append(f"To finish the rest: scorewright resume {here}")
    if len(rows) > 1 and any(status == "finished" for _, status, _ in rows):
        lines.append(f"To compare them: scorewright compare {here}")
    if is_finished and not plan.varied and plan.kind in ("rm", "cm"):
        lines.append(f"To use all {len(rows)} models, give {here} as a scoring command's MODEL.")
    return lines
