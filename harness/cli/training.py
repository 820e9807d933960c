"""`train`."""

from harness.cli import options as shared
from harness.cli.reporting_errors import reporting_errors
from harness.terminal import PlainReporter, say, say_json
from trainer.errors import BadInput


def train(
    kind: shared.KindArgument,
    overrides: shared.Overrides = None,
    recipe: shared.RecipeOption = None,
    out: shared.Out = None,
    gpus: shared.Gpus = None,
    gpu_ids: shared.GpuIds = None,
    cpu_ranks: shared.CpuRanks = None,
    runtime: shared.RuntimeOption = shared.RuntimeName.auto,
    wait: shared.Wait = False,
    detach: shared.Detach = False,
    nodes: shared.Nodes = 1,
    node_rank: shared.NodeRank = None,
    master: shared.Master = None,
    run_id: shared.RunId = None,
    allow_unpinned: shared.AllowUnpinned = False,
    ignore_estimates: shared.IgnoreEstimates = False,
    as_json: shared.Json = False,
) -> None:
    """Train a reward model or a cost model."""
    from harness.arguments import LaunchOptions, NodeOptions, make_request
    from harness.devices import DeviceOptions
    from harness.preflight import preflight
    from harness.run_files import claim_run_folder, default_run_folder, refuse_existing
    from harness.summary import say_summary, shown
    from harness.watching import start_and_watch

    reporter = PlainReporter()
    with reporting_errors(as_json) as document:
        document.update(run=None, status="refused")
        options = LaunchOptions(
            DeviceOptions(gpus, gpu_ids, cpu_ranks),
            NodeOptions(nodes, node_rank, master, run_id),
            runtime.value,
            wait,
            allow_unpinned,
            ignore_estimates,
        )
        request = make_request(kind.value, recipe, overrides or [], options, reporter)
        if nodes > 1 and out is None:
            raise BadInput("several nodes need one run folder.", "Name one that all of them share, with --out.")
        root = out or default_run_folder(request.kind)
        if not node_rank:
            refuse_existing(root)
        preflight(request, reporter)
        claim = claim_run_folder(root, request, reporter)
        outcome = start_and_watch(request, claim.run, detach)

        document.update(run=str(claim.run.root), status=outcome.status)
        if outcome.status in ("refused", "interrupted") and not outcome.launched and nodes == 1:
            claim.withdraw()
            document.update(run=None)
        elif outcome.error and claim.run.receipt.exists():
            outcome.error.mend += f"\nThe receipt is {shown(claim.run.receipt)}."
        if outcome.error:
            raise outcome.error
        if outcome.status == "finished":
            say_summary(request, claim.run, aside=as_json)
        else:
            say(f"{shown(claim.run.root)} is {outcome.status}. `scorewright runs` shows how it is doing.", as_json)
        if as_json:
            say_json(document)
