"""Writes a command's output file atomically, in the format that its name promises, and never over another."""

import json
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import IO, Any

from core.base.errors import BadInput
from core.tables.files import SUFFIXES
from harness.host.paths import timestamped_name
from harness.report.blocks import Chapter, CommandResult, Report, Text
from harness.report.terminal import echo

STDOUT = Path("-")
KNOWN_SUFFIXES = (
    *SUFFIXES,
    *(".html", ".md", ".txt", ".tex", ".xml", ".yaml", ".yml", ".docx", ".zip", ".gz", ".bz2", ".xz", ".zst"),
    *(".svg", ".svgz", ".png", ".pdf", ".jpg", ".jpeg", ".gif", ".webp", ".tif", ".tiff", ".bmp", ".eps", ".ps"),
)
WriteReport = Callable[[dict[str, Any], Report, Callable[[], Report]], CommandResult]


def refuse_existing_file(path: Path | None) -> None:
    if path and (path.exists() or path.is_symlink()):
        raise BadInput(
            f"{path} already exists, and is never overwritten.",
            "Delete it, or name another file.",
            cause="output_exists",
        )


@contextmanager
def atomic_text_writer(path: Path) -> Iterator[IO[str]]:
    """Opens a temporary file that becomes `path` on success. Open it before scoring, so that a bad path fails early."""
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(4)}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary.touch()
    except OSError as error:
        raise BadInput(f"{path} cannot be written: {error.strerror}.", cause="unwritable") from error
    try:
        # backslashreplace writes a lone surrogate from the input back as the same JSON escape.
        with temporary.open("w", encoding="utf-8", errors="backslashreplace") as file:
            yield file
        temporary.rename(path)
    finally:
        temporary.unlink(missing_ok=True)


def default_output(name: str) -> Path:
    return timestamped_name(f"-{name}")


def format_of(path: Path, formats: tuple[str, ...], what: str) -> str:
    """Returns the one of `formats` that the name ends with. A name that promises no format gets the first."""
    name = path.name.lower()
    if found := next((each for each in formats if name.endswith(f".{each}")), None):
        return found
    if name.endswith(KNOWN_SUFFIXES):
        endings = f"{', '.join(f'.{each}' for each in formats[:-1])} or .{formats[-1]}"
        raise BadInput(
            f"{what} cannot be written as {path.suffix}.",
            f"In place of {path}, name a {endings} file.",
            cause="wrong_suffix",
        )
    return formats[0]


def check_report_path(path: Path) -> None:
    if path != STDOUT:
        refuse_existing_file(path)
        _holds_json(path)


def _holds_json(path: Path) -> bool:
    return format_of(path, ("html", "json"), "the report") == "json"


@contextmanager
def report_writer(path: Path, as_json: bool) -> Iterator[WriteReport]:
    """Yields a function that takes the JSON document, the terminal's report and a way to make the page's.

    It writes the document or the page, as the file's name asks, and returns the command's result.
    """
    from harness.report.page import render_page  # Jinja is slow to import, and only `eval` and `compare` come here

    with nullcontext() if path == STDOUT else atomic_text_writer(path) as file:

        def write(document: dict[str, Any], summary: Report, page: Callable[[], Report]) -> CommandResult:
            document = document | {"report": str(path)}
            if file is None:
                if not as_json:  # with --json, stdout is the document's
                    echo(render_page(page()).rstrip("\n"))
                return CommandResult(summary, document, used_stdout=True)
            file.write(json.dumps(document, indent=2) + "\n" if _holds_json(path) else render_page(page()))
            return CommandResult(Report([*summary.blocks, Chapter("", [Text(f"The report is {path}")])]), document)

        yield write
