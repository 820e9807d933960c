"""Writes the best-of-n curve as a plot, with its data beside it."""

import json
from pathlib import Path

from core.base.documents import FORMAT_VERSION
from core.base.errors import BadInput
from harness.console.plots import as_svg, new_plot
from harness.scoring.outputs import atomic_text_writer, default_output, refuse_existing_file


def plot_curve(points: list[dict[str, float]]) -> bytes:
    axes = new_plot("", "KL from the sampled policy, at most (nats)", "mean score of the chosen response")
    axes.set_position((0.14, 0.15, 0.82, 0.7))
    for name in ("proxy", "gold"):
        axes.plot([point["kl"] for point in points], [point[name] for point in points], "o-", markersize=3, label=name)
    marked = [point for point in points if int(point["n"]).bit_count() == 1]
    top = axes.secondary_xaxis("top")
    top.set_xticks([point["kl"] for point in marked], [str(point["n"]) for point in marked])
    top.set_xlabel("n")
    return as_svg(axes)


def write_curve(points: list[dict[str, float]], prompts: int, plot: Path) -> None:
    """Writes the plot, and its data beside it as JSON."""
    with atomic_text_writer(plot) as drawing, atomic_text_writer(plot.with_suffix(".json")) as data:
        drawing.write(plot_curve(points).decode())
        json.dump({"format_version": FORMAT_VERSION, "prompts": prompts, "curve": points}, data, indent=2)


def plot_path(plot: Path | None, out: Path | None, has_gold: bool) -> Path:
    """Returns the plot's path. Raises if the outputs clash with each other or with existing files."""
    plot = plot or (out.with_suffix(".curve.svg") if out else default_output("curve.svg"))
    outputs = [path.resolve() for path in (out, *((plot, plot.with_suffix(".json")) if has_gold else ())) if path]
    if len(set(outputs)) < len(outputs):
        raise BadInput(
            "the picks, the plot and the curve's .json must be three different files.", "Change --plot or --out."
        )
    for path in outputs:
        refuse_existing_file(path)
    return plot
