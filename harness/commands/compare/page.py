"""The page of a comparison, with the runs' curves laid over one another."""

from collections.abc import Iterator
from pathlib import Path

from core.recipe.schema import REINFORCED
from harness.commands.compare.comparison import Comparison
from harness.commands.compare.tables import BETTER, NAMES, Section, sections_of
from harness.console.pages import render
from harness.console.plots import as_image, new_plot
from harness.receipts.metrics import read_metrics
from harness.scoring import tables
from harness.scoring.public_names import public_names
from harness.training.report import smoothed

COLOURS = ("#1f77b4", "#e66100", "#2ca02c", "#d62728", "#9467bd", "#8c564b", "#e377c2", "#555555", "#a6a600", "#17becf")
OTHERS = "#c5cad3"
"""For the settings after the tenth best."""
Curves = dict[str, list[tuple[float, float]]]


def comparison_page(comparison: Comparison) -> str:
    public, sections = public_names(comparison.runs), []
    report = comparison.report | {"runs": [each | {"name": public[each["run"]]} for each in comparison.report["runs"]]}
    for section in sections_of(report):
        names = list(dict.fromkeys(section.labels.values()))
        colours = dict(zip(names, COLOURS, strict=False))
        legend = [
            *colours.items(),
            *([(f"the other {len(names) - len(colours)}", OTHERS)] if names[len(colours) :] else []),
        ]
        sections.append((section, legend, list(_plots(comparison, section, colours))))
    return render("compare.html", Path(__file__).parent, Path(tables.__file__).parent, report=report, sections=sections)


def _plots(comparison: Comparison, section: Section, colours: dict[str, str]) -> Iterator[dict[str, str]]:
    runs = {folder: comparison.runs[folder] for folder in section.labels}
    is_rl = any(run.receipt.kind in REINFORCED for run in runs.values())
    plots: list[tuple[str, Curves, str]] = []
    for key, name in NAMES.items():
        way = BETTER.get(key, "higher")
        curves: Curves = {
            folder: [(each.step, value) for each in run.history if (value := getattr(each, key)) is not None]
            for folder, run in runs.items()
        }
        plots.append((f"Held-out {name}" + (f" ({way} is better)" if way else ""), curves, "o-"))
    key, curves = "reward" if is_rl else "loss", {}
    for folder, run in runs.items():
        points = [(step, row[key]) for step, row in read_metrics(run.folder).items() if key in row]
        curves[folder] = [(step, value) for step, value in smoothed(points, is_noisy=True)[1]] if points else []
    for title, by_run, style in [*plots, (f"Training {key}, smoothed", curves, "-")]:
        if any(by_run.values()):
            axes = new_plot(title, "step" if is_rl else "update")
            for folder, drawn in reversed(by_run.items()):  # the best on top
                if drawn:
                    colour = colours.get(section.labels[folder], OTHERS)
                    axes.plot(*zip(*drawn, strict=True), style, color=colour, linewidth=1.2, markersize=3)
            yield as_image(axes)
