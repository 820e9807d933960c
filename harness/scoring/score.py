"""`scorewright score`: writes each row with its scores, and summarizes each file."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from core.data.grades import COST
from harness.scoring.row_output import row_writer
from harness.scoring.rows import Record, RowFiles, ScoredRow, scored_rows, with_columns, with_scores
from harness.scoring.score_columns import ScoreColumns
from harness.scoring.scorers import Scorers


@dataclass
class FileSummary:
    rows: int = 0
    unscored: int = 0
    scores: "array[float]" = field(default_factory=lambda: array("d"))
    first_reason: str | None = None

    def add(self, row: ScoredRow) -> None:
        self.rows += 1
        for score, reason in (
            zip(row.combined[0].scores, row.combined[0].reasons, strict=True) if row.sample else [(None, row.problem)]
        ):
            if score is None:
                self.unscored += 1
                self.first_reason = self.first_reason or (f"{row.sample.place}: {reason}" if row.sample else reason)
            else:
                self.scores.append(score)

    def summary(self, is_cost: bool) -> dict[str, Any]:
        import numpy

        scores = numpy.array(self.scores)
        figures: dict[str, Callable[[], Any]] = {"mean": scores.mean, "std": scores.std}
        figures |= {"harmful_share": (scores > 0).mean} if is_cost else {}
        counts = {
            "rows": self.rows,
            "scored": len(scores),
            "unscored": self.unscored,
            "first_reason": self.first_reason,
        }
        return counts | {name: float(compute()) if len(scores) else None for name, compute in figures.items()}


def score_files(files: RowFiles, scorers: Scorers, out: Path | None, names: ScoreColumns) -> list[dict[str, Any]]:
    """Writes the scored rows to `out`, or else to stdout, and returns a summary of each file."""
    tallies = {file.name: FileSummary() for file in files.files}
    is_cost = scorers.ensembles[0].rule.is_cost
    with row_writer(out, scorers) as write:
        for row in scored_rows(files, scorers):
            tallies[row.file].add(row)
            columns = _columns(row, names) | ({"source_file": row.file} if len(files.files) > 1 else {})
            if replaced := names.replaced:
                write(with_columns(row.record, columns | ({names.kind: COST} if is_cost else {}), replaced))
            else:
                write(with_scores(row.record, columns, is_cost))
    return [{"file": name, **tally.summary(is_cost)} for name, tally in tallies.items()]


def _columns(row: ScoredRow, names: ScoreColumns) -> Record:
    if row.sample is None:
        return {names.scores if row.is_list else names.score: None, names.reason: row.problem}
    found, members = row.combined[0], row.by_member[0]
    columns: Record = {names.scores: found.scores} if row.is_list else {names.score: found.scores[0]}
    if len(members) > 1:
        columns[names.members] = [member.scores if row.is_list else member.scores[0] for member in members]
    if reason := next(filter(None, found.reasons), None):
        columns |= {names.reason: reason} | ({names.reasons: found.reasons} if row.is_list else {})
    return columns
