"""Draws plots, as SVG unless another format is asked for."""

import base64
import io
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.axes import Axes

PNG_DPI = 200
WITHOUT_DATES = {"svg": {"Date": None, "Creator": None}, "pdf": {"CreationDate": None}, "png": {}}


def new_plot(title: str, x_label: str, y_label: str = "") -> "Axes":
    from matplotlib.figure import Figure  # imported late, as it takes half a second

    figure = Figure(figsize=(5.2, 3.3))
    axes = figure.add_axes((0.14, 0.15, 0.82, 0.75))
    axes.set(title=title, xlabel=x_label, ylabel=y_label)
    return _styled(axes)


def new_panels(count: int, x_label: str) -> list["Axes"]:
    """Returns plots one above another, which share their x axis and have a scale each."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 3 * count), layout="constrained")
    panels = [_styled(axes) for axes in figure.subplots(count, sharex=True, squeeze=False).flat]
    panels[-1].set_xlabel(x_label)
    return panels


def _styled(axes: "Axes") -> "Axes":
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def as_bytes(axes: "Axes", format: str) -> bytes:
    """Draws the whole figure that `axes` is in, as svg, png or pdf."""
    import matplotlib

    if axes.get_legend_handles_labels()[0]:
        for text in axes.legend(frameon=False).get_texts():
            text.set_parse_math(False)  # a model's name may hold dollar signs
    drawn = io.BytesIO()
    with matplotlib.rc_context({"svg.hashsalt": "scorewright", "svg.fonttype": "none"}):
        axes.figure.figure.savefig(drawn, format=format, dpi=PNG_DPI, metadata=WITHOUT_DATES[format])
    return drawn.getvalue()


def as_svg(axes: "Axes") -> bytes:
    return as_bytes(axes, "svg")


def as_image(axes: "Axes") -> dict[str, str]:
    return {"title": axes.get_title(), "uri": f"data:image/svg+xml;base64,{base64.b64encode(as_svg(axes)).decode()}"}
