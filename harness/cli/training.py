"""The `train`, `plan`, `check` and `resume` commands."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from core.base.errors import BadInput
from core.kinds import KINDS
from core.stored.run_folder import RunFolder
from harness.cli import options
from harness.cli.errors import reporting_errors
from harness.launch.options import LaunchOptions
from harness.report.terminal import PlainReporter, echo, echo_json, plural, short_path, surviving_closed_pipes
from harness.runtimes.choices import RuntimeChoice

Vary = Annotated[
    list[str] | None,
    Option(metavar="KEY=A,B,C", help="Train one run for each value. Repeat it for a grid of several keys."),
]
Seeds = Annotated[
    str | None, Option(metavar="N,N", help="Train one run for each seed, in seed-N. They are an ensemble.")
]
Parallel = Annotated[
    int | None,
    Option(min=1, metavar="N", help="The most runs of a sweep at once. By default, as many as find idle GPUs."),
]
PIPE_NOTICE = "scorewright: the output was closed, and training goes on. Ctrl-C saves a checkpoint and stops it."


def train(
    kind: options.KindArgument,
    overrides: options.Overrides = None,
    recipe: options.RecipeOption = None,
    out: options.Out = None,
    vary: Vary = None,
    seeds: Seeds = None,
    parallel: Parallel = None,
    *,
    options: LaunchOptions,
    as_json: options.Json = False,
) -> None:
    """Train a reward model, a cost model or a policy."""
    from harness.cli.outcome import run_and_report, sweep_and_report
    from harness.receipts.sweep import SweepFolder
    from harness.run.new_request import make_request
    from harness.run.run_lock import new_run_folder
    from harness.sweep.grid import make_grid, plan_sweep

    with surviving_closed_pipes(PIPE_NOTICE), reporting_errors(as_json) as document:
        document.update(run=None, status="refused")
        if vary or seeds is not None:
            grid = make_grid(KINDS[kind], recipe, overrides or [], vary or [], seeds, options, PlainReporter())
            sweep = SweepFolder(new_run_folder(grid.settings[0].request, out).resolve())
            planned, queue = plan_sweep(grid, options, parallel)
            document["runs"] = [str(sweep.root / each.name) for each in planned.runs]
            echo(f"A sweep of {plural(len(planned.runs), 'run')}, in {short_path(sweep.root)}", stderr=True)
            sweep_and_report(sweep, planned, queue, options.detach, as_json, document)
        else:
            _refuse_parallel(parallel)
            request = make_request(KINDS[kind], recipe, overrides or [], options, PlainReporter())
            run = RunFolder(new_run_folder(request, out).resolve(), request.cluster.node_rank)
            run_and_report(request, run, options.detach, as_json, document)
        if as_json:
            echo_json(document)


def _refuse_parallel(parallel: int | None) -> None:
    if parallel:
        raise BadInput("--parallel is for a sweep, and this is one run.", "For several GPUs in one run, use --gpus.")


def plan(
    kind: options.KindArgument,
    overrides: options.Overrides = None,
    recipe: options.RecipeOption = None,
    out: options.Out = None,
    vary: Vary = None,
    seeds: Seeds = None,
    parallel: Parallel = None,
    *,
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
    from dataclasses import replace

    from harness.host.paths import RUNS
    from harness.plan.plan import make_plan
    from harness.plan.report import print_plan
    from harness.run.new_request import make_request
    from harness.sweep.grid import make_grid

    with reporting_errors(as_json):
        if options.nodes > 1:  # a plan needs only the node count, so the other flags get placeholders
            options = replace(
                options, node_rank=options.node_rank or 0, master=options.master or "NODE0", run_id="plan"
            )
        if not vary and seeds is None:
            _refuse_parallel(parallel)
            request = make_request(KINDS[kind], recipe, overrides or [], options, PlainReporter())
            planned = make_plan(request, out or RUNS, gpu_memory, rehearse, PlainReporter())
            print_plan(planned, stderr=as_json)
        else:
            grid = make_grid(KINDS[kind], recipe, overrides or [], vary or [], seeds, options, PlainReporter())
            planned = {"runs": list(grid.requests()), "settings": []}
            for setting in grid.settings:
                echo(f"Each run{' with ' if vary else ''}{' '.join(setting.overrides)}:", as_json)
                own = make_plan(setting.request, out or RUNS, gpu_memory, rehearse, PlainReporter())
                print_plan(own, stderr=as_json)
                echo("", as_json)
                planned["settings"].append({"overrides": setting.overrides, **own})
            echo(f"The sweep has {plural(len(planned['runs']), 'run')}, and each needs its own disk space.", as_json)
        if as_json:
            echo_json(planned)


def resume(
    folder: options.RunArgument,
    overrides: options.ResumeOverrides = None,
    *,
    options: LaunchOptions,
    allow_changed_environment: Annotated[
        bool,
        Option(
            "--allow-changed-environment",
            help="Resume even if the training code, packages, Python or runtime changed. The receipt records this.",
        ),
    ] = False,
    source: options.SourceOption = None,
    parallel: Parallel = None,
    as_json: options.Json = False,
) -> None:
    """Resume a run from its newest intact checkpoint, or finish a sweep.

    By default it uses the runtime and the W&B project that the run last had.
    """
    from harness.cli.outcome import run_and_report, sweep_and_report
    from harness.provenance.runs import find_run
    from harness.receipts.statement import Receipt
    from harness.receipts.sweep import sweep_at
    from harness.run.resume_request import resume_request, resume_with_source
    from harness.sweep.grid import resume_sweep

    with surviving_closed_pipes(PIPE_NOTICE), reporting_errors(as_json) as document:
        document.update(run=None, status="refused")
        switches = {"--allow-changed-environment": allow_changed_environment, "--json": as_json}
        words = [*(overrides or []), *options.flags(), *(flag for flag, is_set in switches.items() if is_set)]
        if sweep := sweep_at(folder):
            document.update(run=str(sweep.root), runs=[str(each.root) for each in sweep.runs()])
            if source:
                words += ["--parallel", str(parallel)] if parallel else []
                resume_with_source(source, sweep, words, PlainReporter())
            queue = resume_sweep(sweep, overrides or [], options, parallel, allow_changed_environment, PlainReporter())
            if queue.runs:
                sweep_and_report(sweep, None, queue, options.detach, as_json, document)
            else:
                echo(f"Every run of {short_path(sweep.root)} has finished, and nothing was changed.", as_json)
                document.update(status="finished")
            if as_json:
                echo_json(document)
            return
        _refuse_parallel(parallel)
        found = find_run(folder)
        document.update(run=str(found.root))
        receipt = Receipt.read(found.receipt)
        if receipt.record.status == "finished":
            echo(
                f"{short_path(found.root)} has finished, and nothing was changed. "
                "To train further, name it as a new run's model.source.",
                stderr=as_json,
            )
            if as_json:
                echo_json(document | {"status": "finished"})
            return
        if source:
            resume_with_source(source, found, words, PlainReporter())
        run = RunFolder(found.root, options.node_rank or 0, attempt=len(receipt.record.attempts) + 1)
        request = resume_request(run, receipt, overrides or [], options, PlainReporter(), allow_changed_environment)
        run_and_report(request, run, options.detach, as_json, document)
        if as_json:
            echo_json(document)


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
    shows_all: Annotated[bool, Option("--all", help="List every problem, not just ten per cause.")] = False,
    runtime: Annotated[RuntimeChoice, Option(help="The runtime to tokenize in, if a model is given.")] = "auto",
    as_json: options.Json = False,
) -> None:
    """Report a data set's problems and statistics. Needs no GPU."""
    from harness.commands import check as checking
    from harness.commands.check_report import print_check
    from harness.launch.placement import Placement
    from harness.launch.session import open_session

    with reporting_errors(as_json) as document, open_session() as session:
        if (
            data
            and data.partition("=")[0].startswith(("data.", "model.", "loss."))
            and "=" in data
            and not Path(data).exists()
        ):
            overrides = [data, *(overrides or [])]
            data = None
        placement = Placement(runtime=runtime)
        found = checking.check(data, overrides or [], KINDS[kind] if kind else None, recipe, placement, session)
        print_check(found.report, shows_all, stderr=as_json)
        document.update(found.report)
        if found.refusal:
            raise found.refusal
        echo("\nThe data can be trained on.", stderr=as_json)
        if as_json:
            echo_json(found.report)
