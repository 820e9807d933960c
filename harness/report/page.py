"""Shows a report as one HTML file, which needs no network and runs no script. The template escapes every value."""

import base64
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from harness.report.blocks import Report
from harness.report.plots import draw
from harness.report.terminal import printable


def render_page(report: Report) -> str:
    loader = FileSystemLoader(Path(__file__).parent)
    templates = Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    templates.filters |= {"type_name": lambda block: type(block).__name__, "draw": draw, "data_uri": _data_uri}
    return printable(templates.get_template("page.html").render(report=report)) + "\n"


def _data_uri(content: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"
