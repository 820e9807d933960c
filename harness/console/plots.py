"""Plots as SVG, and the templates that hold them. Templates escape all that they are given."""

import base64
import io
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from harness.console.terminal import printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def new_plot(title: str, across: str, up: str = "") -> "Axes":
    from matplotlib.figure import Figure  # half a second

    figure = Figure(figsize=(5.2, 3.3))
    axes = figure.add_axes((0.14, 0.15, 0.82, 0.75))
    axes.set(title=title, xlabel=across, ylabel=up)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def as_svg(axes: "Axes") -> bytes:
    import matplotlib

    if axes.get_legend_handles_labels()[0]:
        for text in axes.legend(frameon=False).get_texts():
            text.set_parse_math(False)  # a model's name may hold dollar signs
    drawn = io.BytesIO()
    with matplotlib.rc_context({"svg.hashsalt": "scorewright", "svg.fonttype": "none"}):
        axes.figure.figure.savefig(drawn, format="svg", metadata={"Date": None, "Creator": None})
    return drawn.getvalue()


def as_image(axes: "Axes") -> dict[str, str]:
    return {"title": axes.get_title(), "uri": f"data:image/svg+xml;base64,{base64.b64encode(as_svg(axes)).decode()}"}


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
