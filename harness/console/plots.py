"""Draws plots as SVG."""

import base64
import io
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def new_plot(title: str, x_label: str, y_label: str = "") -> "Axes":
    from matplotlib.figure import Figure  # imported late, as it takes half a second

    figure = Figure(figsize=(5.2, 3.3))
    axes = figure.add_axes((0.14, 0.15, 0.82, 0.75))
    axes.set(title=title, xlabel=x_label, ylabel=y_label)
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
