"""The `export`, `bundle` and `archive` commands."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from core.base.errors import BadInput
from harness.cli import options
from harness.cli.errors import reporting_errors
from harness.cli.options import FLAGS
from harness.launch.options import DeviceOptions
from harness.report.terminal import PlainReporter, echo, echo_json, echo_table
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
    """Check a run's model against its receipt, then write it in the chosen format."""
    from harness.commands import export as exporting

    with reporting_errors():
        if base and not base.startswith("model.base="):
            raise BadInput(f"`export` takes one model, and {base} is not model.base=PATH.")
        devices = DeviceOptions(runtime=runtime, allow_unpinned=allow_unpinned)
        exporting.export(folder, format, out, base and base.partition("=")[2], devices, PlainReporter())
        echo(f"Exported as {format}, to {out}")


class Part(StrEnum):
    data = "data"
    model = "model"
    packages = "packages"


def bundle(
    folder: options.ArtifactsArgument,
    overrides: options.MovedInputs = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="The bundle's folder, which must be new or empty.")] = None,
    without: Annotated[
        list[Part] | None, Option(help="Leave a part out, such as private data. It may be repeated.")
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
    """Gather what a replay needs on a host with no network. It says the size first."""
    import shlex

    from harness.commands.bundle import plan_bundle, refuse_target, write_bundle
    from harness.launch.session import open_session
    from harness.provenance.artifacts import find_artifacts
    from harness.provenance.input_locations import only_moved
    from harness.report.terminal import byte_size

    with reporting_errors(as_json), open_session() as session:
        artifacts, left_out = find_artifacts(folder), [part.value for part in without or []]
        if out:
            refuse_target(out, artifacts)
        elif not dry_run:
            raise BadInput("--out is missing.", "Name the bundle's folder, or add --dry-run to see only its size.")
        plan = plan_bundle(artifacts, only_moved(overrides or [], "bundle"), left_out, runtime, source, session)
        rows = [
            (part.capitalize(), byte_size(size), _contents(list(plan.parts[part]))) for part, size in plan.sizes.items()
        ]
        rows += [(part.capitalize(), "", "left out") for part in plan.manifest.left_out]
        echo_table([*rows, ("Total", byte_size(total := sum(plan.sizes.values())), "")], as_json)
        if plan.parts.get("data"):
            echo("The data includes its text and images. To keep them private, add --without data.", as_json)
        if out and not dry_run:
            total = write_bundle(plan, out, session.reporter)
            command = f"scorewright replay {shlex.quote(out.name)}"
            echo(f"Wrote {byte_size(total)}. Copy it to the other host, and run there: {command}", as_json)
        if as_json:
            written = str(out.resolve()) if out and not dry_run else None
            echo_json({"bundle": written, "bytes": total, "parts": plan.sizes, "left_out": plan.manifest.left_out})


def _contents(names: list[str]) -> str:
    from harness.report.terminal import plural

    image = "".join(f", among them {name}" for name in names if name.startswith("image."))
    return plural(len(names), "file") + image if names else "built in"


app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Pack, restore or inspect a checkpoint.")
Folder = Annotated[Path, typer.Argument(metavar="DIR")]
Target = Annotated[Path, typer.Option(metavar="DIR", help="A new folder, or one left by an interrupted attempt.")]
MAX_FILES_SHOWN = 12


@app.command()
def pack(folder: Folder, out: Target) -> None:
    """Split any folder into 64 MiB parts, with a manifest of SHA256s."""
    from harness.commands.archive import pack
    from harness.report.terminal import plural

    with reporting_errors():
        manifest = pack(folder, out)
        echo(f"Packed {plural(len(manifest.files), 'file')} into {plural(len(manifest.parts), 'part')} in {out}")


@app.command()
def restore(folder: Folder, out: Target) -> None:
    """Rebuild a folder from its parts, and verify every file."""
    from harness.commands.archive import restore
    from harness.report.terminal import plural

    with reporting_errors():
        echo(f"Restored and verified {plural(len(restore(folder, out).files), 'file')} in {out}")


@app.command()
def inspect(folder: Folder, as_json: options.Json = False) -> None:
    """Describe an archive or a checkpoint. It also reads DeepSpeed ZeRO-2's, without running any pickle."""
    from harness.commands.inspect import inspect

    with reporting_errors(as_json):
        report = inspect(folder)
        if as_json:
            return echo_json(report)
        rows: list[tuple[str, object]] = []
        for key, value in report.items():
            if isinstance(value, dict):
                shown = list(value.items())[: MAX_FILES_SHOWN if key == "files" else 0]
                rows.append((key, f"{len(value):,}" + (" (--json lists all)" if len(shown) < len(value) else "")))
                rows += [("", f"{size:>15,}  {name}") for name, size in shown]
            elif isinstance(value, list):
                rows.append((key, ", ".join(map(str, value)) or "none"))
            else:
                rows.append((key, f"{value:,}" if type(value) is int else value))
        return echo_table((key.replace("_", " "), value) for key, value in rows)
