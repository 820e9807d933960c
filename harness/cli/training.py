"""The `train`, `plan`, `check` and `resume` commands."""

from typing import Annotated

from typer import Argument, Option

from core.kinds import KINDS
from harness.cli import options
from harness.cli.errors import print_result, reporting_errors
from harness.launch.options import LaunchOptions, ResumeOptions, SweepOptions
from harness.report.terminal import PlainReporter, surviving_closed_pipes
from harness.runtimes.choices import RuntimeChoice

PIPE_NOTICE = "scorewright: the output was closed, and training goes on. Ctrl-C saves a checkpoint and stops it."


def train(
    kind: options.KindArgument,
    overrides: options.Overrides = None,
    recipe: options.RecipeOption = None,
    out: options.Out = None,
    *,
    sweeping: SweepOptions,
    options: LaunchOptions,
    as_json: options.Json = False,
) -> None:
    """Train a reward model, a cost model or a policy."""
    from harness.commands.train import Training

    with surviving_closed_pipes(PIPE_NOTICE), reporting_errors(as_json) as document:
        result = Training(options, document, PlainReporter()).start(KINDS[kind], recipe, overrides or [], out, sweeping)
        print_result(result, as_json, follows_progress=True)


def plan(
    kind: options.KindArgument,
    overrides: options.Overrides = None,
    recipe: options.RecipeOption = None,
    out: options.Out = None,
    *,
    sweeping: SweepOptions,
    options: LaunchOptions,
    gpu_memory: Annotated[
        float | None,
        Option(min=1, metavar="GB", help="Plan for GPUs with this nominal memory. By default this host's, or 80."),
    ] = None,
    rehearse: Annotated[
        bool, Option("--rehearse", help="Also measure memory in a full-size dry run on PyTorch's meta device.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Show what `train` would do and the resources it would need. Uses no GPU and downloads no weights.

    It accepts all of `train`'s launch options, so that a command can be pasted as it is.
    """
    from harness.plan.plan import report_plan

    with reporting_errors(as_json):
        asked = KINDS[kind], recipe, overrides or [], out, sweeping, options
        print_result(report_plan(*asked, gpu_memory, rehearse, PlainReporter()), as_json)


def resume(
    folder: options.RunArgument,
    overrides: options.ResumeOverrides = None,
    *,
    options: LaunchOptions,
    resuming: ResumeOptions,
    as_json: options.Json = False,
) -> None:
    """Resume a run from its newest intact checkpoint, or finish a sweep.

    By default it uses the runtime and the W&B project that the run last had.
    """
    from harness.commands.train import Training

    with surviving_closed_pipes(PIPE_NOTICE), reporting_errors(as_json) as document:
        result = Training(options, document, PlainReporter()).resume(folder, overrides or [], resuming, as_json)
        print_result(result, as_json, follows_progress=True)


def check(
    data: Annotated[
        str | None,
        Argument(metavar="DATA", help="A file, folder, glob or hub data set. By default, the recipe's data."),
    ] = None,
    overrides: options.Overrides = None,
    kind: Annotated[
        options.KindName | None, Option(help="By default, the first of rm, cm, sft and grpo that fits the columns.")
    ] = None,
    recipe: Annotated[
        str | None,
        Option(metavar="NAME|FILE", help="Also tokenize, with this recipe's model. model.source= does so too."),
    ] = None,
    shows_all: Annotated[bool, Option("--all", help="List every problem, not just five per cause.")] = False,
    runtime: Annotated[RuntimeChoice, Option(help="The runtime to tokenize in, if a model is given.")] = "auto",
    as_json: options.Json = False,
) -> None:
    """Report a data set's problems and statistics. Needs no GPU."""
    from harness.commands.check_report import report_check

    with reporting_errors(as_json):
        result = report_check(data, overrides or [], KINDS[kind] if kind else None, recipe, runtime, shows_all)
        print_result(result, as_json, follows_progress=True)
