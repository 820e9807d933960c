"""Renders HTML pages. The templates escape every value."""

from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from harness.report.terminal import printable


def render(template: str, *other_folders: Path, **content: Any) -> str:
    loader = FileSystemLoader([Path(__file__).parent, *other_folders])
    templates = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    templates.filters["percent"] = lambda share: "-" if share is None else f"{share:.1%}"
    templates.filters["figure"] = _figure
    return printable(templates.get_template(template).render(**content)) + "\n"


def _figure(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    return "-" if value is None else f"{value:,}" if type(value) is int else str(value)
