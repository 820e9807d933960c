"""The `bundle` command."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Option

from core.base.errors import BadInput
from harness.cli import options as shared
from harness.cli.errors import reporting_errors
from harness.console.terminal import echo, echo_json, echo_table
from harness.runtimes.choices import BundleChoice


class Part(StrEnum):
    data = "data"
    model = "model"
    packages = "packages"


def bundle(
    folder: shared.ArtifactsArgument,
    overrides: shared.MovedInputs = None,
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
    as_json: shared.Json = False,
) -> None:
    """Gather what a replay needs on a host with no network. It says the size first."""
    import shlex

    from harness.commands.bundle.bundle import plan_bundle, refuse_target, write_bundle
    from harness.console.units import byte_size
    from harness.launch.session import open_session
    from harness.provenance.artifacts import find_artifacts
    from harness.provenance.input_locations import only_moved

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
    from harness.console.units import plural

    image = "".join(f", among them {name}" for name in names if name.startswith("image."))
    return plural(len(names), "file") + image if names else "built in"
