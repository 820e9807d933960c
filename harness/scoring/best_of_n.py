"""`scorewright best-of-n`."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from core.data.files import DataFile
from harness.console.plots import as_svg, new_plot
from harness.scoring.rows import Record, ScoredRow, scored_rows, with_columns
from harness.scoring.scorers import Scorers
from harness.scoring.statistics import best_of_n_kl, expected_best

EVERY_N_UP_TO = 16


@dataclass
class Curve:
    """Sums over prompts. It goes up to the fewest responses that any has, so that every n covers the same prompts."""

    prompts: int = 0
    fewest: int | None = None
    sums: dict[int, list[float]] = field(default_factory=lambda: defaultdict(lambda: [0.0, 0.0]))

    def add(self, merits: list[float], proxy: list[float], gold: list[float]) -> None:
        self.prompts += 1
        self.fewest = min(self.fewest or len(proxy), len(proxy))
        for n in range(1, self.fewest + 1):
            # Beyond that: powers of two and their halves between, and the first prompt's count.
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


@dataclass
class Chooser:
    """The first ensemble is the proxy. The others are known by their position."""

    scorers: Scorers
    cost_ensemble: int | None
    gold_ensemble: int | None
    max_cost: float
    curve: Curve = field(default_factory=Curve)
    shortest_row: str | None = None

    def choose_all(self, files: list[DataFile], write: Callable[[Record], object]) -> dict[str, Any]:
        counts = {"prompts": 0, "picked": 0, "no_safe_response": 0, "unscored": 0}
        first_reason = None
        for row in scored_rows(files, self.scorers):
            columns = self._choose(row)
            outcome = (
                "picked"
                if columns["best_index"] is not None
                else "no_safe_response"
                if columns.get("no_safe_response")
                else "unscored"
            )
            counts["prompts"] += 1
            counts[outcome] += 1
            first_reason = first_reason or columns.get("reason")
            write(with_columns(row.record, columns | ({"source_file": row.file} if len(files) > 1 else {})))
        curve = {
            "curve": self.curve.points(),
            "curve_prompts": self.curve.prompts,
            "fewest_responses": self.shortest_row,
        }
        return counts | {"first_reason": first_reason} | (curve if self.gold_ensemble else {})

    def _choose(self, row: ScoredRow) -> Record:
        columns: Record = {"best_index": None, "best_response": None}
        if row.sample is None or not row.is_list:
            return columns | {"reason": row.problem or "best-of-n needs a list of `responses`, and this row has one."}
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
            known = {index: cost for index in merits if (cost := costs[index]) is not None}
            merits = {index: merits[index] for index, cost in known.items() if cost <= self.max_cost}
            columns["no_safe_response"] = bool(known) and not merits
            if columns["no_safe_response"]:
                columns["least_harmful_index"] = min(known, key=known.__getitem__)
        if merits:
            best = columns["best_index"] = max(merits, key=merits.__getitem__)
            columns["best_response"] = row.sample.responses[best][-1].text
        if reason := next((each for scored in row.combined for each in scored.reasons if each), None):
            columns["reason"] = f"{row.sample.place}: {reason}"
        return columns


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
