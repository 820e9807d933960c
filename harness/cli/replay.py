"""The `replay` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from core.base.errors import RunFailed
from harness.cli import options as shared
from harness.cli.errors import reporting_errors
from harness.console.terminal import PlainReporter, echo, echo_json
from harness.launch.options import DeviceOptions


def replay(
    folder: shared.ArtifactsArgument,
    overrides: Annotated[
        list[str] | None,
        Argument(metavar="KEY=VALUE", help="A compute.* key, or the path of model.source, data.train or data.eval."),
    ] = None,
    steps: Annotated[int | None, Option(min=1, metavar="N", help="Replay only this many updates.")] = None,
    from_step: Annotated[int, Option(min=0, metavar="K", help="Start from the checkpoint of this step.")] = 0,
    tolerance: Annotated[
        float, Option(min=0, metavar="FRACTION", help="The mean relative loss difference allowed on other hardware.")
    ] = 0.05,
    scratch: Annotated[Path | None, Option(metavar="DIR", help="Where to train. By default, the cache folder.")] = None,
    source: shared.SourceOption = None,
    *,
    options: DeviceOptions,
    as_json: shared.Json = False,
) -> None:
    """Train again from the receipt, and compare every update and output with the recorded one."""
    from harness.cli.replay_report import describe_replay
    from harness.commands.replay.replay import Replayer, ReplayOptions
    from harness.host.paths import cache_folder
    from harness.provenance.artifacts import find_artifacts

    with reporting_errors(as_json):
        asked = ReplayOptions(from_step, steps, tolerance, source)
        replayer = Replayer(find_artifacts(folder), overrides or [], asked, options, PlainReporter())
        found = replayer.run(scratch or cache_folder() / "replays")
        echo("", stderr=True)
        echo("\n".join(describe_replay(found)), as_json)
        if as_json:
            echo_json(found.model_dump())
        if found.verdict == "different":
            raise SystemExit(RunFailed.exit_code)
