"""Writes the best-of-n curve as a plot, with its data beside it."""

import json
import textwrap
from pathlib import Path
from typing import Any

from core.base.documents import FORMAT_VERSION, write_atomically
from core.base.errors import BadInput
from harness.console.plots import as_bytes, new_panels
from harness.console.terminal import printable
from harness.inputs.scorers import Ensemble
from harness.scoring.outputs import atomic_text_writer, default_output, refuse_existing_file
from harness.scoring.public_names import public_names
from harness.scoring.report_files import STDOUT, format_of

FORMATS = ("svg", "png", "pdf")
MEANING = {"rm": "reward (higher is better)", "cm": "cost (lower is better)"}
TITLE_WIDTH = 64
CurveScorers = dict[str, dict[str, Any]]
"""For `proxy` and `gold`: the `models` and their `kind`."""


def curve_scorers(proxy: Ensemble, gold: Ensemble) -> CurveScorers:
    return {
        role: {"models": [member.name for member in ensemble.members], "kind": ensemble.kind}
        for role, ensemble in (("proxy", proxy), ("gold", gold))
    }


def headings_of(scorers: CurveScorers) -> list[str]:
    return ["n", "KL", *(f"{role.title()} {MEANING[each['kind']]}" for role, each in scorers.items())]


def plot_curve(points: list[dict[str, float]], scorers: CurveScorers, format: str) -> bytes:
    """Each scorer gets its own panel, as their scales are unrelated."""
    panels = new_panels(len(scorers), "KL from the sampled policy, at most (nats)")
    for axes, (role, scorer), color in zip(panels, scorers.items(), ("C0", "C1"), strict=True):
        axes.plot([each["kl"] for each in points], [each[role] for each in points], "o-", markersize=3, color=color)
        title = printable(f"{role.title()}: {', '.join(public_names(scorer['models']).values())}")
        lines = textwrap.fill(title, TITLE_WIDTH, max_lines=4, break_on_hyphens=False)
        axes.set_title(lines, loc="left", fontsize="medium", parse_math=False)
        axes.set_ylabel(f"the pick's mean {MEANING[scorer['kind']]}".replace(" (", "\n("))
    marked = [point for point in points if int(point["n"]).bit_count() == 1]
    top = panels[0].secondary_xaxis("top")
    top.set_xticks([point["kl"] for point in marked], [str(point["n"]) for point in marked])
    top.set_xlabel("n, the number of responses that the proxy picks from")
    return as_bytes(panels[0], format)


def write_curve(points: list[dict[str, float]], prompts: int, scorers: CurveScorers, plot: Path) -> None:
    """Writes the plot, and its data beside it as JSON."""
    with atomic_text_writer(plot.with_suffix(".json")) as data:
        document = {"format_version": FORMAT_VERSION, "prompts": prompts, "curve": points, "scorers": scorers}
        json.dump(document, data, indent=2)
        write_atomically(plot, plot_curve(points, scorers, format_of(plot, FORMATS, "the plot")))


def plot_path(plot: Path | None, out: Path | None, has_gold: bool) -> Path:
    """Returns the plot's path. Raises if the outputs clash with each other or with existing files."""
    if plot and (plot == STDOUT or not plot.name):
        raise BadInput(
            "--plot needs a file's name, as the curve's data is saved beside it.", "Name one, such as c.svg."
        )
    plot = plot or (out.with_suffix(".curve.svg") if out else default_output("curve.svg"))
    outputs = [path.resolve() for path in (out, *((plot, plot.with_suffix(".json")) if has_gold else ())) if path]
    if len(set(outputs)) < len(outputs):
        raise BadInput(
            "the picks, the plot and the curve's .json must be three different files.", "Change --plot or --out."
        )
    for path in outputs:
        refuse_existing_file(path)
    format_of(plot, FORMATS, "the plot")
    return plot
