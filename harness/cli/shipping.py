"""The `export`, `bundle` and `archive` commands."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from harness.cli import options
from harness.cli.errors import print_result, reporting_errors
from harness.cli.options import FLAGS
from harness.launch.options import DeviceOptions
from harness.report.terminal import PlainReporter, echo, plural
from harness.runtimes.choices import BundleChoice, RuntimeChoice

FORMATS = "transformers is the model as it is, peft is a LoRA run's adapter, and safe-rlhf-v is that project's layout."


def export(
    folder: Annotated[
        Path, Argument(metavar="RUN", help="A finished run, its model/ or best-model/, or a checkpoint.")
    ],
    format: Annotated[Literal["safe-rlhf-v", "transformers", "peft"], Option(help=FORMATS)],
    out: Annotated[Path, Option(metavar="DIR", help="A new folder.")],
    base: Annotated[
        str | None, Argument(metavar="model.base=PATH", help="For a checkpoint: where its run's base model is now.")
    ] = None,
    runtime: Annotated[RuntimeChoice, Option(help="The runtime that makes a checkpoint's model.")] = "auto",
    allow_unpinned: Annotated[bool, FLAGS["allow_unpinned"]] = False,
) -> None:
    """Check a run's model against its receipt, then write it in the chosen format.

    \f
    `transformers` writes a verified copy of `model/`, or of `best-model/` if the run stands for that. The README of a
    `peft` export has the code that loads and runs it. `safe-rlhf-v` takes a LLaVA scorer from `transformers-4.48`, and
    writes safetensors.

    It builds its folder under a hidden name that ends in `.scorewright-partial`. If it is killed, the next `export` or
    `bundle` there deletes that.
    """
    from harness.commands import export as exporting

    with reporting_errors():
        devices = DeviceOptions(runtime=runtime, allow_unpinned=allow_unpinned)
        exporting.export(folder, format, out, exporting.base_named_by(base), devices, PlainReporter())
        echo(f"Exported as {format}, to {out}")


class BundlePart(StrEnum):
    data = "data"
    model = "model"
    packages = "packages"


def bundle(
    folder: options.ArtifactsArgument,
    overrides: options.MovedInputs = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="The bundle's folder, which must be new or empty.")] = None,
    without: Annotated[
        list[BundlePart] | None, Option(help="Leave a part out, such as private data. It may be repeated.")
    ] = None,
    runtime: Annotated[
        BundleChoice, Option(help="venv takes the packages as wheels. The others take their image.")
    ] = "venv",
    source: Annotated[
        str | None, Option(metavar="DIR", help="A checkout of the run's source, for a run that does not keep it.")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Say the size, and write nothing.")] = False,
    as_json: options.Json = False,
) -> None:
    """Gather what a replay needs on a host with no network. It says the size first.

    \f
    Inputs are found as for a replay, are fetched from the hub if necessary, and must have the receipt's hashes. The
    bundle is built in a hidden folder whose name ends in `.scorewright-partial`, and is moved into place once it is
    complete. If the command is killed, run it again.

    `--without data` leaves out the rows and images, and `--without model` the base model and any scorers. `replay` then
    asks for them by name and hash. `--without packages` is for a host that has them already. For `--runtime docker` or
    `apptainer`, first build the image with `image`. Nothing in `--source` is run.

    The wheels are those that this host would install, so a host with an older glibc may not accept them all. They are
    listed through uv's package index, and then downloaded with no credentials.
    """
    from harness.commands.bundle import make_bundle

    with reporting_errors(as_json):
        left_out = [part.value for part in without or []]
        print_result(make_bundle(folder, overrides or [], out, left_out, runtime, source, dry_run, as_json), as_json)


app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Pack, restore or inspect a checkpoint.")
FolderArgument = Annotated[Path, typer.Argument(metavar="DIR", help="The folder to read.")]
Target = Annotated[Path, typer.Option(metavar="DIR", help="A new folder, or one left by an interrupted attempt.")]


@app.command()
def pack(folder: FolderArgument, out: Target) -> None:
    """Split any folder into 64 MiB parts, with a manifest of SHA256s.

    \f
    A link to a file is stored as the file itself. A checkpoint is not checked against its manifest. If `pack` or
    `restore` is interrupted, run it again. A second command is refused while one is writing the folder.
    """
    from harness.commands.archive import pack

    with reporting_errors():
        manifest = pack(folder, out)
        echo(f"Packed {plural(len(manifest.files), 'file')} into {plural(len(manifest.parts), 'part')} in {out}")


@app.command()
def restore(folder: FolderArgument, out: Target) -> None:
    """Rebuild a folder from its parts, and verify every file.

    \f
    It reports every missing or damaged part before it writes anything, and cannot write outside its target.
    """
    from harness.commands.archive import restore

    with reporting_errors():
        echo(f"Restored and verified {plural(len(restore(folder, out).files), 'file')} in {out}")


@app.command()
def inspect(folder: FolderArgument, as_json: options.Json = False) -> None:
    """Describe an archive or a checkpoint. It also reads DeepSpeed ZeRO-2's, without running any pickle.

    \f
    It shows the step, ranks, sizes and contents. It does not check a checkpoint against its manifest, as `resume` does.
    """
    from harness.commands.inspect import report_contents

    with reporting_errors(as_json):
        print_result(report_contents(folder, as_json), as_json)
