"""Plots, as data, and how matplotlib draws them. It is imported late, as that takes half a second."""

import io
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING, Any, Literal

from harness.report.terminal import printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Point = tuple[float, float]
Style = Literal["line", "measured", "held out", "best", "guide"]
STYLES: dict[Style, dict[str, Any]] = {
    "line": {},
    "measured": {"marker": "o", "markersize": 3},
    "held out": {"marker": "o", "linestyle": "--", "color": "C1"},
    "best": {"marker": "*", "markersize": 11, "linestyle": "", "color": "black"},
    "guide": {"linestyle": ":", "linewidth": 1.5, "color": "grey"},
}
MAX_POINTS, BINS = 300, 30
TITLE_WIDTH, PNG_DPI = 64, 200
WITHOUT_DATES = {"svg": {"Date": None, "Creator": None}, "pdf": {"CreationDate": None}, "png": {}}


@dataclass(frozen=True)
class Line:
    points: Sequence[Point]
    label: str = ""
    style: Style = "line"
    colour: str | None = None


@dataclass(frozen=True)
class Bubbles:
    points: Sequence[Point]
    weights: Sequence[float]
    label: str


@dataclass(frozen=True)
class Histogram:
    groups: dict[str, Sequence[float]]
    """The values of each group, by its label. They share their bins."""


@dataclass(frozen=True)
class Threshold:
    axis: Literal["x", "y"]
    value: float
    label: str


@dataclass(frozen=True)
class TopAxis:
    """Other names for some places on the x axis."""

    ticks: dict[float, str]
    label: str


Mark = Line | Bubbles | Histogram | Threshold | TopAxis


@dataclass(frozen=True)
class Plot:
    title: str
    x_label: str
    y_label: str = ""
    marks: Sequence[Mark] = ()


def smoothed(points: Sequence[Point], is_noisy: bool) -> tuple[int, list[Point]]:
    """Returns how many consecutive points each mean covers, and the means."""
    size = max(-(-len(points) // MAX_POINTS), min(10, -(-len(points) // 10)) if is_noisy else 1)
    groups = (points[at : at + size] for at in range(0, len(points), size))
    return size, [(fmean(x for x, _ in each), fmean(y for _, y in each)) for each in groups]


def draw(plot: Plot) -> bytes:
    """Returns a plot as SVG, in the size that a page has for it."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5.2, 3.3))
    axes = figure.add_axes((0.14, 0.15, 0.82, 0.75))  # an automatic layout would take twice as long
    axes.set_title(printable(plot.title), parse_math=False)
    _fill(axes, plot)
    return _saved(figure, "svg")


def draw_panels(plots: Sequence[Plot], format: str) -> bytes:
    """Returns plots one above another, as svg, png or pdf. They share their x axis, and have a scale each."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 3 * len(plots)), layout="constrained")
    for axes, plot in zip(figure.subplots(len(plots), sharex=True, squeeze=False).flat, plots, strict=True):
        title = textwrap.fill(printable(plot.title), TITLE_WIDTH, max_lines=4, break_on_hyphens=False)
        axes.set_title(title, loc="left", fontsize="medium", parse_math=False)
        _fill(axes, plot)
        axes.label_outer()
    return _saved(figure, format)


def _fill(axes: "Axes", plot: Plot) -> None:
    axes.set(xlabel=plot.x_label, ylabel=plot.y_label)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    for mark in plot.marks:
        _add(axes, mark)
    if axes.get_legend_handles_labels()[0]:
        for text in axes.legend(frameon=False).get_texts():
            text.set(text=printable(text.get_text()), parse_math=False)  # a name may hold dollar signs


def _add(axes: "Axes", mark: Mark) -> None:
    match mark:
        case Line():
            # A line through one point would not show.
            style: dict[str, Any] = {"linewidth": 1, "color": mark.colour, "marker": "" if mark.points[1:] else "."}
            axes.plot(*zip(*mark.points, strict=True), label=mark.label, **(style | STYLES[mark.style]))
        case Bubbles():
            areas = [10 + 110 * each / max(mark.weights) for each in mark.weights]
            axes.scatter([x for x, _ in mark.points], [y for _, y in mark.points], areas, label=mark.label)
        case Histogram():
            values = [value for group in mark.groups.values() for value in group]
            for label, group in mark.groups.items():
                axes.hist(group, bins=BINS, range=(min(values), max(values)), alpha=0.6, label=label)
        case Threshold():
            add_line = axes.axvline if mark.axis == "x" else axes.axhline
            add_line(mark.value, color="firebrick", linestyle=":", label=mark.label)
        case TopAxis():
            top = axes.secondary_xaxis("top")
            top.set_xticks(list(mark.ticks), list(mark.ticks.values()))
            top.set_xlabel(mark.label)


def _saved(figure: "Figure", format: str) -> bytes:
    import matplotlib

    drawn = io.BytesIO()
    with matplotlib.rc_context({"svg.hashsalt": "scorewright", "svg.fonttype": "none"}):
        figure.savefig(drawn, format=format, dpi=PNG_DPI, metadata=WITHOUT_DATES[format])
    return drawn.getvalue()
