"""`scorewright train` and `resume`: starts a run or a sweep, follows it, and says how it ended.

Reference: json > train

- `run`: the run's folder, or the sweep's. It is null if the run was refused.
- `status`: how it ended or, with `--detach`, what it is doing.
- `runs`: in a sweep, each run's folder.

Reference: json > resume

The keys are those of `train`: `run`, `status` and `runs`.
"""

import shlex
from pathlib import Path
from typing import Any

from core.base.errors import Interrupted, NoResources, ScorewrightError, Stopped
from core.kinds import Kind
from core.stored.run_folder import RunFolder
from harness.launch.detached import RunOutcome
from harness.launch.options import LaunchOptions, ResumeOptions, SweepOptions, refuse_parallel
from harness.launch.request import Request
from harness.provenance.runs import describe_stop, find_run, state_of
from harness.receipts.statement import Receipt
from harness.receipts.sweep import SweepFolder, SweepPlan, sweep_at
from harness.report.blocks import CommandResult, Report, Text
from harness.report.reporter import Reporter
from harness.report.terminal import plural, short_path
from harness.run.client import start_run
from harness.run.new_request import make_request
from harness.run.resume_request import resume_request, resume_with_source
from harness.run.run_lock import new_run_folder
from harness.run.summary import run_summary
from harness.sweep.client import start_sweep
from harness.sweep.grid import make_grid, plan_sweep, resume_sweep
from harness.sweep.messages import Queue, sweep_summary


class TrainCommand:
    """One call of `train` or `resume`. It fills `document` in as it goes, so that an error's JSON names the run too."""

    def __init__(self, options: LaunchOptions, document: dict[str, Any], reporter: Reporter) -> None:
        self._options, self._document, self._reporter = options, document, reporter
        document.update(run=None, status="refused")

    def start(
        self, kind: Kind, recipe: str | None, overrides: list[str], out: Path | None, sweeping: SweepOptions
    ) -> CommandResult:
        options, reporter = self._options, self._reporter
        if not sweeping.is_sweep:
            refuse_parallel(sweeping.parallel)
            request = make_request(kind, recipe, overrides, options, reporter)
            run = RunFolder(new_run_folder(request, out).resolve(), request.cluster.node_rank)
            return self._follow_run(request, run)
        grid = make_grid(kind, recipe, overrides, sweeping.vary or [], sweeping.seeds, options, reporter)
        sweep = SweepFolder(new_run_folder(grid.settings[0].request, out).resolve())
        plan, queue = plan_sweep(grid, options, sweeping.parallel)
        self._document["runs"] = [str(sweep.root / each.name) for each in plan.runs]
        reporter.note(f"A sweep of {plural(len(plan.runs), 'run')}, in {short_path(sweep.root)}")
        return self._follow_sweep(sweep, plan, queue)

    def resume(self, folder: Path, overrides: list[str], asked: ResumeOptions, as_json: bool) -> CommandResult:
        """With `--source`, that release takes this process's place, and is given the rest of the command."""
        options, reporter, allows_changes = self._options, self._reporter, asked.allow_changed_environment
        switches = {"--allow-changed-environment": allows_changes, "--json": as_json}
        words = [*overrides, *options.flags(), *(flag for flag, is_set in switches.items() if is_set)]
        if sweep := sweep_at(folder):
            self._document.update(run=str(sweep.root), runs=[str(each.root) for each in sweep.runs()])
            if asked.source:
                words += ["--parallel", str(asked.parallel)] if asked.parallel else []
                resume_with_source(asked.source, sweep, words, reporter)
            queue = resume_sweep(sweep, overrides, options, asked.parallel, allows_changes, reporter)
            if not queue.runs:
                return self._finished(f"Every run of {short_path(sweep.root)} has finished, and nothing was changed.")
            return self._follow_sweep(sweep, None, queue)
        refuse_parallel(asked.parallel)
        found = find_run(folder)
        self._document.update(run=str(found.root))
        receipt = Receipt.read(found.receipt)
        if receipt.record.status == "finished":
            further = "To train further, name it as a new run's model.source."
            return self._finished(f"{short_path(found.root)} has finished, and nothing was changed. {further}")
        if asked.source:
            resume_with_source(asked.source, found, words, reporter)
        run = RunFolder(found.root, options.node_rank or 0, attempt=len(receipt.record.attempts) + 1)
        return self._follow_run(resume_request(run, receipt, overrides, options, reporter, allows_changes), run)

    def _finished(self, text: str) -> CommandResult:
        return CommandResult(Report([Text(text)]), self._document | {"status": "finished"})

    def _follow_run(self, request: Request, claimed: RunFolder) -> CommandResult:
        outcome, run = start_run(request, claimed, self._options.detach, self._reporter)
        self._document.update(run=run and str(run.root), status=outcome.status)
        if run is None:
            raise _why_not_begun(outcome)
        if run != claimed:
            self._reporter.note(f"The run folder was moved, and is now {short_path(run.root)}.")
        resume = f"scorewright resume {shlex.quote(short_path(run.root))}"
        if isinstance(outcome.error, Stopped | Interrupted):
            stopped = Report([Text(f"{describe_stop(run)} To resume: {resume}")])
            return CommandResult(stopped, self._document, _exit_code(outcome, outcome.error))
        if outcome.error:
            if outcome.status != "refused":
                outcome.error.hint += f"\nThe receipt is {short_path(run.receipt)}."
                if checkpoint := state_of(run).checkpoint:
                    outcome.error.hint += f" To resume from step {checkpoint:,}: {resume}"
                elif isinstance(outcome.error, NoResources):
                    outcome.error.hint += f" To resume: {resume}"
            raise outcome.error
        if outcome.status == "finished":
            return CommandResult(run_summary(run), self._document)
        detached = f"{short_path(run.root)} is {outcome.status}. {_how_to_follow(run.root)}"
        return CommandResult(Report([Text(detached)]), self._document)

    def _follow_sweep(self, sweep: SweepFolder, plan: SweepPlan | None, queue: Queue) -> CommandResult:
        outcome = start_sweep(sweep, plan, queue, self._options.detach)
        self._document.update(status=outcome.status)
        if outcome.error and not outcome.launched and not sweep.plan.exists():
            raise _why_not_begun(outcome)
        self._document.update(run=str(sweep.root))
        if outcome.status in ("running", "waiting"):
            what = f"{short_path(sweep.root)} is {outcome.status}, with {plural(len(queue.runs), 'run')} to finish."
            report = Report([Text(f"{what} {_how_to_follow(sweep.root)}")])
        elif sweep.plan.exists():
            report = sweep_summary(sweep)
        else:
            self._reporter.note("The sweep's folder was moved. Its sweep.log has the summary.")
            report = Report([])
        if isinstance(outcome.error, Stopped):
            return CommandResult(report, self._document, _exit_code(outcome, outcome.error))
        return CommandResult(report, self._document, error=outcome.error)


def _why_not_begun(outcome: RunOutcome) -> ScorewrightError:
    assert outcome.error is not None
    if outcome.by_ctrl_c:
        return Interrupted("interrupted before training began.", cause="interrupted")
    return outcome.error


def _exit_code(outcome: RunOutcome, error: ScorewrightError) -> int:
    return Interrupted.exit_code if outcome.by_ctrl_c else error.exit_code


def _how_to_follow(folder: Path) -> str:
    return f"To follow it: scorewright logs {shlex.quote(short_path(folder))} --follow"
