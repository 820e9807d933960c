"""The `archive pack`, `archive restore` and `archive inspect` commands."""

from pathlib import Path
from typing import Annotated

import typer

from harness.cli import options as shared
from harness.cli.errors import reporting_errors
from harness.console.terminal import echo, echo_json, echo_table

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Pack, restore or inspect a checkpoint.")
Folder = Annotated[Path, typer.Argument(metavar="DIR")]
Target = Annotated[Path, typer.Option(metavar="DIR", help="A new folder, or one left by an interrupted attempt.")]
MAX_FILES_SHOWN = 12


@app.command()
def pack(folder: Folder, out: Target) -> None:
    """Split any folder into 64 MiB parts, with a manifest of SHA256s."""
    from harness.commands.archive.pack import pack
    from harness.console.units import plural

    with reporting_errors():
        manifest = pack(folder, out)
        echo(f"Packed {plural(len(manifest.files), 'file')} into {plural(len(manifest.parts), 'part')} in {out}")


@app.command()
def restore(folder: Folder, out: Target) -> None:
    """Rebuild a folder from its parts, and verify every file."""
    from harness.commands.archive.restore import restore
    from harness.console.units import plural

    with reporting_errors():
        echo(f"Restored and verified {plural(len(restore(folder, out).files), 'file')} in {out}")


@app.command()
def inspect(folder: Folder, as_json: shared.Json = False) -> None:
    """Describe an archive or a checkpoint. It also reads DeepSpeed ZeRO-2's, without running any pickle."""
    from harness.commands.archive.inspect import inspect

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
