"""The commands that look at, or set up, this host: `gpus`, `doctor`, `image`, `pin` and `example-data`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from core.base.errors import BadInput, NoResources
from harness.cli import options
from harness.cli.errors import reporting_errors
from harness.report.terminal import PlainReporter, echo, echo_json, echo_table
from harness.runtimes.choices import ImageChoice


def gpus(as_json: options.Json = False) -> None:
    """Show each GPU as idle, busy or unknown, and why."""
    from dataclasses import asdict

    from harness.launch.gpus import survey
    from harness.report.terminal import byte_size

    with reporting_errors(as_json):
        found = survey()
        if found.problem:
            echo(f"There are no GPUs here: {found.problem}.", stderr=as_json)
        if as_json:
            echo_json([asdict(gpu) for gpu in found.gpus])
        elif found.gpus:
            rows = [
                (
                    gpu.index,
                    gpu.name or "?",
                    byte_size(gpu.memory_bytes) if gpu.memory_bytes else "?",
                    (gpu.uuid or "?")[:12],
                    gpu.state,
                    gpu.reason,
                )
                for gpu in found.gpus
            ]
            echo_table([("GPU", "Name", "Memory", "UUID", "State", "Reason"), *rows])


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
    """Write a manifest of SHA256s, for model.pin or data.pin."""
    from harness.commands.pin import make_manifest
    from harness.host.outputs import KNOWN_SUFFIXES
    from harness.report.terminal import plural

    with reporting_errors():
        name = out.name.lower()
        if name.endswith(KNOWN_SUFFIXES) and not name.endswith((".json", ".yaml", ".yml", ".txt")):  # JSON is all these
            raise BadInput(f"a pin cannot be written as {out.suffix}.", f"In place of {out}, name a .json file.")
        if out.exists():
            raise BadInput(f"{out} already exists, and a pin is never overwritten.", "Delete it, or name another file.")
        manifest = make_manifest(source, revision, data, PlainReporter())
        out.parent.mkdir(parents=True, exist_ok=True)
        manifest.write(out)
        key = "model.pin" if "config" in manifest.facts else "data.pin"
        echo(f"Pinned {plural(len(manifest.files), 'file')}. To make a run check these hashes, add {key}={out}")


def doctor(as_json: options.Json = False) -> None:
    """Check the GPU driver, each runtime, disk space and pins, and suggest fixes."""

    from harness.commands.doctor import examine

    with reporting_errors(as_json):
        findings = examine()
        rows: list[tuple[str, str, str]] = []
        for each in findings:
            rows += [(each.check, each.state, each.detail), *([("", "", each.hint)] if each.hint else [])]
        echo_table(rows, stderr=as_json)
        if as_json:
            echo_json(
                [
                    {"check": each.check, "state": each.state, "detail": each.detail, "mend": each.hint}
                    for each in findings
                ]
            )
        if any(each.state == "problem" for each in findings):
            raise SystemExit(NoResources.exit_code)


def example_data(out: Annotated[Path, Option(metavar="DIR", help="A new folder.")]) -> None:
    """Write the tutorial's synthetic data.

    train.jsonl has 1,024 pairs with labels for helpfulness and safety, and test.jsonl has 200 more. answers.jsonl has
    1,024 responses for SFT. Their images are in images/. The rows are the same every time.
    """
    from harness.commands.example_data import write_example_data

    with reporting_errors():
        write_example_data(out)
        echo(f"Wrote train.jsonl, test.jsonl, answers.jsonl and their images to {out}")
