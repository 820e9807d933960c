"""The commands that look at, or set up, this host: `gpus`, `doctor`, `image`, `pin` and `example-data`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from harness.cli import options
from harness.cli.errors import print_result, reporting_errors
from harness.report.terminal import PlainReporter, echo
from harness.runtimes.choices import ImageChoice


def gpus(as_json: options.Json = False) -> None:
    """Show each GPU as idle, busy or unknown, and why.

    \f
    - `idle`: at most 100 MiB is in use, as nvidia-smi counts it, and the GPU has no process and no reservation.
    - `busy`: it is usable, but not idle. The reason names the user and process if they are visible.
    - `unknown`: it is lost, inaccessible, in prohibited compute mode, partitioned by MIG, failing ECC, not reporting
      its memory, on a driver older than 525, outside compute capability 7.0 to 12.x, or excluded by
      `CUDA_VISIBLE_DEVICES`. It is never selected.

    `--gpus N` prefers idle GPUs of one model with the best interconnect. A recipe that asks for GPUs never falls back
    to the CPU. Other programs do not take our locks, so the GPUs are probed again just before launch, and each rank
    checks that it has the expected UUID. `--wait` polls every 2 s, and waiting runs are not served in order of arrival.
    """
    from harness.commands.doctor import list_gpus

    with reporting_errors(as_json):
        print_result(list_gpus(as_json), as_json)


def image(runtime: Annotated[ImageChoice, Option(help="The runtime to build it for.")] = "docker") -> None:
    """Build the training image, which has both stacks, unless it already exists, and print its tag or path."""
    from tempfile import TemporaryDirectory

    from harness.host.source import stage_source
    from harness.launch.nvml import probe
    from harness.runtimes.registry import build_image

    with reporting_errors(), TemporaryDirectory() as folder:
        echo(build_image(runtime, probe().host, stage_source(Path(folder)), PlainReporter()))


def pin(
    source: Annotated[str, Argument(metavar="SOURCE", help="A model's folder or hub id, or a data file or folder.")],
    out: Annotated[Path, Option(metavar="FILE", help="Where to write the manifest.")],
    revision: Annotated[str | None, Option(metavar="REVISION", help="The hub revision.")] = None,
    data: Annotated[bool, Option("--data", help="SOURCE is a hub data set, not a hub model.")] = False,
) -> None:
    """Write a manifest of SHA256s, for model.pin or data.pin.

    \f
    The manifest of a data folder covers its data files and their images. [Models](models.md#pins) has the built-in
    pins.
    """
    from harness.commands.pin import write_pin

    with reporting_errors():
        print_result(write_pin(source, out, revision, data, PlainReporter()))


def doctor(as_json: options.Json = False) -> None:
    """Check the GPU driver, each runtime, disk space and pins, and suggest fixes.

    \f
    It exits 3 if it finds a problem.
    """
    from harness.commands.doctor import examine_host

    with reporting_errors(as_json):
        print_result(examine_host(), as_json)


def example_data(out: Annotated[Path, Option(metavar="DIR", help="A new folder.")]) -> None:
    """Write the tutorial's synthetic data.

    train.jsonl has 1,024 pairs with labels for helpfulness and safety, and test.jsonl has 200 more. answers.jsonl has
    1,024 responses for SFT. Their images are in images/. The rows are the same every time.
    """
    from harness.commands.example_data import write_example_data

    with reporting_errors():
        write_example_data(out)
        echo(f"Wrote train.jsonl, test.jsonl, answers.jsonl and their images to {out}")
