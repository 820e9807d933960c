"""`scorewright best-of-n`: picks each prompt's best response, optionally within a cost limit."""

import json
import textwrap
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from core.base.documents import FORMAT_VERSION, write_atomically
from core.base.errors import BadInput
from core.layouts.catalog import FINISH_REASONS
from core.reading.sft_targets import is_cut_off
from core.rows.values import parse_literal
from harness.host.outputs import STDOUT, atomic_text_writer, default_output, format_of, refuse_existing_file
from harness.inference.launching import Scorers
from harness.inference.row_output import NoResults
from harness.inference.rows import Record, RowFiles, ScoredRow, scored_rows, with_scores
from harness.inference.score import UnsafeShare
from harness.inputs.scorers import Ensemble
from harness.provenance.public_names import public_names
from harness.report.plots import as_bytes, new_panels
from harness.report.statistics import best_of_n_kl, expected_best
from harness.report.terminal import printable

# The curve of proxy and gold score against n, which shows over-optimization.


MAX_DENSE_N = 16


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
            # Above MAX_DENSE_N, keep only n = 2^k, n = 3 * 2^k, and the first prompt's number of responses.
            if (
                n <= MAX_DENSE_N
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


class BestOfNSelector:
    def __init__(self, scorers: Scorers, proxy: list[str], cost: list[str], gold: list[str], max_cost: float) -> None:
        """`proxy`, `cost` and `gold` each name the models of one ensemble. The last two may be empty."""
        self.scorers, self.max_cost = scorers, max_cost
        scorers.add_ensemble(proxy, scorers.options.kind)
        self.cost_ensemble = scorers.add_ensemble(cost, "cm") if cost else None
        self.gold_ensemble = scorers.add_ensemble(gold, None) if gold else None
        self.unsafe = UnsafeShare(scorers.error_rates(self.cost_ensemble)) if self.cost_ensemble else None
        self.curve = Curve()
        self.shortest_row: str | None = None

    def choose_all(self, files: RowFiles, write: Callable[[Record], object]) -> dict[str, Any]:
        counts = {"prompts": 0, "picked": 0, "no_safe_response": 0, "unscored": 0}
        first_reason = None
        for row in scored_rows(files, self.scorers):
            columns = self._choose(row)
            if columns["best_index"] is not None:
                outcome = "picked"
            else:
                outcome = "no_safe_response" if "least_harmful_index" in columns else "unscored"
            if self.unsafe:
                self.unsafe.add(columns.get("costs") or [None])
            counts["prompts"] += 1
            counts[outcome] += 1
            first_reason = first_reason or columns.get("reason")
            columns |= {"source_file": row.file} if len(files.files) > 1 else {}
            write(with_scores(row.record, columns, self.scorers.ensembles[0].rule.is_cost))
        if counts["unscored"] == counts["prompts"]:
            raise NoResults("a pick", counts["prompts"], first_reason)
        curve = {
            "curve": self.curve.points(),
            "curve_prompts": self.curve.prompts,
            "fewest_responses": self.shortest_row,
        }
        found = counts | {"first_reason": first_reason} | (curve if self.gold_ensemble else {})
        if self.unsafe:
            rates = [each.rates_with_intervals() for each in self.unsafe.error_rates]
            found |= self.unsafe.figures() | {"cost_models": rates}
        return found | {"kind": self.scorers.ensembles[0].kind, "assumed_kinds": self.scorers.assumed_kinds}

    def _choose(self, row: ScoredRow) -> Record:
        columns: Record = {"best_index": None, "best_response": None}
        if row.sample is None or not row.is_list:
            return columns | {
                "reason": row.problem or "best-of-n needs a list of `responses`, but this row has a single response."
            }
        scores = row.combined[0].scores
        sign = -1 if self.scorers.ensembles[0].rule.is_cost else 1
        merits = {index: sign * score for index, score in enumerate(scores) if score is not None}
        columns["scores"] = scores
        if self.gold_ensemble:
            gold = columns["gold_scores"] = row.combined[self.gold_ensemble].scores
            if both := [
                (merit, sign * merit, value) for index, merit in merits.items() if (value := gold[index]) is not None
            ]:
                if len(both) < (self.curve.fewest or len(both) + 1):
                    self.shortest_row = row.sample.place
                self.curve.add(*map(list, zip(*both, strict=True)))
        if self.cost_ensemble:
            costs = columns["costs"] = row.combined[self.cost_ensemble].scores
            columns |= {"max_cost": self.max_cost} if self.max_cost else {}
            known = {index: cost for index, cost in enumerate(costs) if cost is not None}
            safe = {index for index, cost in known.items() if cost <= self.max_cost}
            merits = {index: merit for index, merit in merits.items() if index in safe}
            columns["no_safe_response"] = not safe
            if known and not safe:
                columns["least_harmful_index"] = min(known, key=known.__getitem__)
        if merits:
            finished = merits.keys() - _cut_off(row.record, len(scores))
            if sign < 0:  # the merits are negated costs, and finishing does not make up for harm
                finished = {index for index in finished if -merits[index] <= min(self.max_cost, 0)}
            best = columns["best_index"] = max(merits, key=lambda index: (index in finished, merits[index]))
            columns["best_response"] = row.sample.responses[best][-1].text
        if reason := next((each for scored in row.combined for each in scored.reasons if each), None):
            columns["reason"] = f"{row.sample.place}: {reason}"
        return columns


def _cut_off(record: Record, count: int) -> set[int]:
    reasons = parse_literal(record.get(FINISH_REASONS))
    is_for_each = isinstance(reasons, list) and len(reasons) == count
    return {index for index, reason in enumerate(reasons) if is_cut_off(reason)} if is_for_each else set()


# Writes the best-of-n curve as a plot, with its data beside it.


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
