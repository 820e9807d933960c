"""The `replay` command."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from core.base.errors import RunFailed, listing
from harness.cli import options as shared
from harness.cli.errors import reporting_errors
from harness.cli.options import MovedInputs
from harness.console.terminal import PlainReporter, echo, echo_json
from harness.launch.options import DeviceOptions

if TYPE_CHECKING:
    from harness.commands.replay.verdict import Verdict


def replay(
    folder: shared.RunArgument,
    overrides: MovedInputs = None,
    steps: Annotated[int | None, Option(min=1, metavar="N", help="Replay only this many updates.")] = None,
    from_step: Annotated[int, Option(min=0, metavar="K", help="Start from the checkpoint of this step.")] = 0,
    tolerance: Annotated[
        float, Option(min=0, metavar="FRACTION", help="The mean relative loss difference allowed on other hardware.")
    ] = 0.05,
    scratch: Annotated[Path | None, Option(metavar="DIR", help="Where to train. By default, the cache folder.")] = None,
    *,
    options: DeviceOptions,
    as_json: shared.Json = False,
) -> None:
    """Train again from the receipt, and compare every update with the recorded one."""
    from harness.commands.replay.replay import Replayer
    from harness.host.paths import cache_folder
    from harness.provenance.run_index import find_receipt_folder

    with reporting_errors(as_json):
        run, scratch = find_receipt_folder(folder), scratch or cache_folder() / "replays"
        found = Replayer(run, overrides or [], options, PlainReporter()).run(from_step, steps, tolerance, scratch)
        echo("", stderr=True)
        echo("\n".join(_describe_replay(found)), as_json)
        if as_json:
            echo_json(found.model_dump())
        if found.verdict == "different":
            raise SystemExit(RunFailed.exit_code)


def _describe_replay(found: "Verdict") -> Iterable[str]:
    if difference := found.first_difference:
        yield f"different: {difference.problem}\nLikely cause: {difference.cause}"
        return
    steps = f"steps {found.first_step:,} to {found.last_step:,} of {found.steps_recorded:,}"
    if found.verdict == "identical":
        what = "rows, losses and gradients" if found.has_fingerprints else "losses and gradient norms"
        also = ", and so are the final weights and evaluation" if found.outputs_compared else ""
        yield f"identical: in {steps} the {what} are the same, bit for bit{also}."
    else:
        gaps = f"{found.relative_loss_difference:.3%} on average, and at most {found.largest_loss_difference:.2g}"
        yield f"close: in {steps} the losses differ by {gaps}."
        yield from (
            f"The final {key} was {pair[0]:.4f} in the run, and {pair[1]:.4f} in the replay."
            for key, pair in found.final_figures.items()
        )
        yield f"Bit-identical results are not expected, because:\n{listing(found.other_hardware)}"
    if found.other_environment:
        yield f"The environment differs from the recorded one:\n{listing(found.other_environment)}"
    if not found.same_rows:
        yield "warning: the rows' digest differs from the receipt's, so a later step may differ. Replay a full epoch."
