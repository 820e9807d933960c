"""The `train`, `plan` and `resume` commands."""

from typing import Annotated

from typer import Option

from core.protocol.run_folder import RunFolder
from harness.cli import options as shared
from harness.cli.errors import reporting_errors
from harness.console.terminal import PlainReporter, echo, echo_json
from harness.launch.options import LaunchOptions


def train(
    kind: shared.KindArgument,
    overrides: shared.Overrides = None,
    recipe: shared.RecipeOption = None,
    out: shared.Out = None,
    seeds: Annotated[
        str | None, Option(metavar="N,N", help="Train an ensemble: one run per seed, in sequence, in RUN/seed-N.")
    ] = None,
    *,
    options: LaunchOptions,
    as_json: shared.Json = False,
) -> None:
    """Train a reward model, a cost model or a policy."""
    from harness.cli.outcome import run_and_report
    from harness.training.new_folder import new_run_folder
    from harness.training.new_request import make_request, requests_for_seeds

    with reporting_errors(as_json) as document:
        document.update(run=None, status="refused")
        request = make_request(kind.value, recipe, overrides or [], options, PlainReporter())
        root = new_run_folder(request, out)
        if seeds is None:
            run_and_report(
                request, RunFolder(root.resolve(), request.cluster.node_rank), options.detach, as_json, document
            )
        else:
            members = requests_for_seeds(request, seeds, overrides or [])
            document["runs"] = [str(root.resolve() / name) for name in members]
            for name, member in members.items():
                echo(f"{name}:", stderr=True)
                run_and_report(member, RunFolder(root.resolve() / name), options.detach, as_json, document)
            document["run"] = str(root.resolve())
            echo(f"\nTo use all {len(members)} models, give {root} as a scoring command's MODEL.", stderr=as_json)
        if as_json:
            echo_json(document)


def plan(
    kind: shared.KindArgument,
    overrides: shared.Overrides = None,
    recipe: shared.RecipeOption = None,
    out: shared.Out = None,
    *,
    options: LaunchOptions,
    gpu_memory: Annotated[
        float | None,
        Option(min=1, metavar="GB", help="Plan for GPUs with this nominal memory. By default this host's, or 80."),
    ] = None,
    rehearse: Annotated[
        bool, Option("--rehearse", help="Also measure memory in a full-size dry run on PyTorch's meta device.")
    ] = False,
    as_json: shared.Json = False,
) -> None:
    """Show what `train` would do and the resources it would need. Uses no GPU and downloads no weights.

    It accepts all of `train`'s launch options, so that a command can be pasted as it is.
    """
    from dataclasses import replace

    from harness.cli.plan_report import print_plan
    from harness.commands.plan.plan import make_plan
    from harness.host.paths import RUNS
    from harness.training.new_request import make_request

    with reporting_errors(as_json):
        if options.nodes > 1:  # a plan needs only the node count, so the other flags get placeholders
            options = replace(
                options, node_rank=options.node_rank or 0, master=options.master or "NODE0", run_id="plan"
            )
        request = make_request(kind.value, recipe, overrides or [], options, PlainReporter())
        planned = make_plan(request, out or RUNS, gpu_memory, rehearse, PlainReporter())
        print_plan(planned, stderr=as_json)
        if as_json:
            echo_json(planned)


def resume(
    folder: shared.RunArgument,
    overrides: shared.ResumeOverrides = None,
    *,
    options: LaunchOptions,
    allow_changed_environment: Annotated[
        bool,
        Option(
            "--allow-changed-environment",
            help="Resume even if the training code, packages, Python or runtime changed. The receipt records this.",
        ),
    ] = False,
    source: shared.SourceOption = None,
    as_json: shared.Json = False,
) -> None:
    """Resume a run from its newest intact checkpoint. By default it uses the runtime that the run last had."""
    from harness.cli.outcome import run_and_report
    from harness.console.terminal import short_path
    from harness.provenance.run_index import find_run
    from harness.receipts.statement import Receipt
    from harness.training.resume.recorded import resume_with_source
    from harness.training.resume.request import resume_request

    with reporting_errors(as_json) as document:
        document.update(run=None, status="refused")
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
            switches = {"--allow-changed-environment": allow_changed_environment, "--json": as_json}
            words = [*(overrides or []), *options.flags(), *(flag for flag, is_set in switches.items() if is_set)]
            resume_with_source(source, found, receipt, words, PlainReporter())
        run = RunFolder(found.root, options.node_rank or 0, attempt=len(receipt.record.attempts) + 1)
        request = resume_request(run, receipt, overrides or [], options, PlainReporter())
        if allow_changed_environment:
            request.allow_changed_environment = True
            request.command.append("--allow-changed-environment")
        run_and_report(request, run, options.detach, as_json, document)
        if as_json:
            echo_json(document)
