"""The curve of proxy and gold score against n, which shows over-optimization."""

import json
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from core.base.documents import FORMAT_VERSION
from core.base.errors import BadInput
from harness.console.plots import as_svg, new_plot
from harness.scoring.outputs import default_output, refuse_existing_file, writing_text
from harness.scoring.statistics import best_of_n_kl, expected_best

EVERY_N_UP_TO = 16


@dataclass
class Curve:
    """Accumulates the expected proxy and gold scores of the best of n responses, summed over prompts.

    n goes up to the fewest responses that any prompt has, so that every point covers the same prompts.
    """

    prompts: int = 0
    fewest: int | None = None
    sums: dict[int, list[float]] = field(default_factory=lambda: defaultdict(lambda: [0.0, 0.0]))

    def add(self, merits: list[float], proxy: list[float], gold: list[float]) -> None:
        self.prompts += 1
        self.fewest = min(self.fewest or len(proxy), len(proxy))
        for n in range(1, self.fewest + 1):
            # Above EVERY_N_UP_TO, keep only n = 2^k, n = 3 * 2^k, and the first prompt's number of responses.
            if (
                n <= EVERY_N_UP_TO
                or (n // (n & -n)) in (1, 3)
                or (n == self.fewest and (self.prompts == 1 or n in self.sums))
            ):
                for index, values in enumerate((proxy, gold)):
                    self.sums[n][index] += expected_best(merits, values, n)

    def points(self) -> list[dict[str, float]]:
        return [
            {"n": n, "kl": best_of_n_kl(n), "proxy": proxy / self.prompts, "gold": gold / self.prompts}
            for n, (proxy, gold) in sorted(self.sums.items())
            if n <= (self.fewest or 0)
        ]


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
    with writing_text(plot) as drawing, writing_text(plot.with_suffix(".json")) as data:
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
