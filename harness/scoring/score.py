"""`scorewright score`."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from core.data.files import DataFile
from harness.scoring.rows import Record, ScoredRow, scored_rows, with_columns, writing_lines
from harness.scoring.scorers import Scorers


@dataclass
class Tally:
    """Welford's running mean and variance."""

    rows: int = 0
    scored: int = 0
    unscored: int = 0
    positive: int = 0
    mean: float = 0.0
    squares: float = 0.0
    first_reason: str | None = None

    def add(self, row: ScoredRow) -> None:
        self.rows += 1
        for score, reason in (
            zip(row.combined[0].scores, row.combined[0].reasons, strict=True) if row.sample else [(None, row.problem)]
        ):
            if score is None:
                self.unscored += 1
                self.first_reason = self.first_reason or (f"{row.sample.place}: {reason}" if row.sample else reason)
                continue
            self.scored += 1
            self.positive += score > 0
            change = score - self.mean
            self.mean += change / self.scored
            self.squares += change * (score - self.mean)

    def summary(self, is_cost: bool) -> dict[str, Any]:
        figures = {"mean": self.mean, "std": math.sqrt(self.squares / max(1, self.scored))}
        figures |= {"harmful_share": self.positive / max(1, self.scored)} if is_cost else {}
        counts = {
            "rows": self.rows,
            "scored": self.scored,
            "unscored": self.unscored,
            "first_reason": self.first_reason,
        }
        return counts | {name: value if self.scored else None for name, value in figures.items()}


def score_files(files: list[DataFile], scorers: Scorers, out: Path) -> list[dict[str, Any]]:
    """Returns a summary of each file."""
    tallies = {file.name: Tally() for file in files}
    with writing_lines(out) as write:
        for row in scored_rows(files, scorers):
            tallies[row.file].add(row)
            write(with_columns(row.record, _columns(row) | ({"source_file": row.file} if len(files) > 1 else {})))
    return [{"file": name, **tally.summary(scorers.ensembles[0].rule.is_cost)} for name, tally in tallies.items()]


def _columns(row: ScoredRow) -> Record:
    if row.sample is None:
        return {"scores" if row.is_list else "score": None, "reason": row.problem}
    found, members = row.combined[0], row.by_member[0]
    columns: Record = {"scores": found.scores} if row.is_list else {"score": found.scores[0]}
    if len(members) > 1:
        columns["member_scores"] = [member.scores if row.is_list else member.scores[0] for member in members]
    if reason := next(filter(None, found.reasons), None):
        columns |= {"reason": reason} | ({"reasons": found.reasons} if row.is_list else {})
    return columns
