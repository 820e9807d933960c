"""`scorewright score`: writes each row with its scores, and summarizes each file."""

from array import array
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from core.data.grades import COST
from harness.scoring.row_output import NoResults, row_writer
from harness.scoring.rows import Record, RowFiles, ScoredRow, scored_rows, with_columns, with_scores
from harness.scoring.score_columns import ScoreColumns
from harness.scoring.scorers import Scorers
from harness.scoring.unsafe_share import UnsafeShare


@dataclass
class FileSummary:
    unsafe: UnsafeShare | None
    """None if the scores are rewards."""
    rows: int = 0
    unscored: int = 0
    scores: "array[float]" = field(default_factory=lambda: array("d"))
    first_reason: str | None = None

    def add(self, row: ScoredRow) -> None:
        scores, reasons = (row.combined[0].scores, row.combined[0].reasons) if row.sample else ([None], [row.problem])
        self.rows += 1
        for score, reason in zip(scores, reasons, strict=True):
            if score is None:
                self.unscored += 1
                self.first_reason = self.first_reason or (f"{row.sample.place}: {reason}" if row.sample else reason)
            else:
                self.scores.append(score)
        if self.unsafe:
            self.unsafe.add(scores)

    def figures(self) -> dict[str, Any]:
        import numpy

        scores = numpy.array(self.scores)
        return {
            "rows": self.rows,
            "scored": len(scores),
            "unscored": self.unscored,
            "first_reason": self.first_reason,
            "mean": float(scores.mean()) if len(scores) else None,
            "std": float(scores.std()) if len(scores) else None,
        } | (self.unsafe.figures() if self.unsafe else {})


def score_files(files: RowFiles, scorers: Scorers, out: Path | None, names: ScoreColumns) -> dict[str, FileSummary]:
    """Writes the scored rows to `out`, or else to stdout, and returns a summary of each file, by its name."""
    is_cost = scorers.ensembles[0].rule.is_cost
    names.check_sign(is_cost)
    by_file = {file.name: FileSummary(UnsafeShare(scorers.error_rates(0)) if is_cost else None) for file in files.files}
    with row_writer(out, scorers) as write:
        for row in scored_rows(files, scorers):
            by_file[row.file].add(row)
            columns = _columns(row, names) | ({"source_file": row.file} if len(files.files) > 1 else {})
            if replaced := names.replaced:
                write(with_columns(row.record, columns | ({names.kind: COST} if is_cost else {}), replaced))
            else:
                write(with_scores(row.record, columns, is_cost))
        if not any(each.scores for each in by_file.values()):
            reasons = filter(None, (each.first_reason for each in by_file.values()))
            raise NoResults("a score", sum(each.rows for each in by_file.values()), next(reasons, None))
    return by_file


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
