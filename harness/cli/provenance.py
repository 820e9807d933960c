"""The `verify`, `keygen`, `sign`, `diff` and `replay` commands."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from harness.cli import options
from harness.cli.errors import print_result, reporting_errors
from harness.cli.options import MovedInputs
from harness.launch.options import DeviceOptions
from harness.report.terminal import PlainReporter


def verify(
    folder: Annotated[Path, Argument(metavar="RUN", help="A run folder, a model folder or a bundle.")],
    overrides: MovedInputs = None,
    key: Annotated[Path | None, Option(metavar="FILE", help="Require a valid signature by this public key.")] = None,
    as_json: options.Json = False,
) -> None:
    """Check a run's files, available inputs and signature against its receipt."""
    from harness.commands.receipts import verify_folder

    with reporting_errors(as_json):
        print_result(verify_folder(folder, overrides or [], key), as_json)


def keygen(
    out: Annotated[Path, Option(metavar="FILE", help="The private key. The public one is FILE.pub.")] = Path(
        "scorewright.key"
    ),
) -> None:
    """Make an Ed25519 key pair. With SCOREWRIGHT_KEY_PASSPHRASE set, the private key is encrypted."""
    from harness.commands.receipts import make_key

    with reporting_errors():
        print_result(make_key(out))


def sign(
    folder: options.RunArgument,
    key: Annotated[Path, Option("--key", "--sign-key", metavar="FILE", help="The private key, from `keygen`.")],
) -> None:
    """Check that a run's files match its receipt, then sign the receipt."""
    from harness.commands.receipts import sign_folder

    with reporting_errors():
        print_result(sign_folder(folder, key))


def diff(
    first: Annotated[Path, Argument(metavar="RUN")],
    second: Annotated[Path, Argument(metavar="RUN")],
    as_json: options.Json = False,
) -> None:
    """Compare two runs: their inputs, environments, updates and results."""
    from harness.commands.receipts import diff_folders

    with reporting_errors(as_json):
        print_result(diff_folders(first, second), as_json)


def replay(
    folder: options.ArtifactsArgument,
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
    source: Annotated[str | None, options.FLAGS["source"]] = None,
    *,
    options: DeviceOptions,
    as_json: options.Json = False,
) -> None:
    """Train again from the receipt, and compare every update and output with the recorded one."""
    from harness.host.paths import cache_folder
    from harness.provenance.artifacts import find_artifacts
    from harness.replay.replay import Replayer, ReplayOptions
    from harness.replay.report import report_replay

    with reporting_errors(as_json):
        asked = ReplayOptions(from_step, steps, tolerance, source)
        replayer = Replayer(find_artifacts(folder), overrides or [], asked, options, PlainReporter())
        print_result(report_replay(replayer.run(scratch or cache_folder() / "replays")), as_json, follows_progress=True)
