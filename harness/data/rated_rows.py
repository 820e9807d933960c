"""Compares the rows that each rate one response to the same prompt."""

from itertools import groupby
from operator import itemgetter

from core.data.grouping import as_ranking
from core.data.problems import RowProblem
from core.data.rows import Sample, Split
from harness.data.audit import LABEL, problems_within
from harness.data.row_index import RowIndex

RATED = "data_set = ? AND split = ? AND merit IS NOT NULL"


def rank_by_prompt(index: RowIndex, data_set: str, split: Split, is_cm: bool) -> int:
    """Replaces each prompt's rows with one ranking. Returns how many rows were joined to an earlier one."""
    index.query(f"CREATE TABLE rated AS SELECT prompt, id, offset, merit FROM rows WHERE {RATED}", data_set, split)
    joined = 0
    with index.reading():
        for _, group in groupby(index.query("SELECT * FROM rated ORDER BY prompt, id"), itemgetter(0)):
            rows = list(group)
            place = index.place(rows[0][1])
            place = place._replace(origin=place.origin._replace(expects_ties=True))
            problems = [each for _, row, *_ in rows for each in index.problems.pop(row, ())]
            try:
                rated = [(Sample.of_line(index.line(offset)), merit) for *_, offset, merit in rows]
                sample = as_ranking(rated, is_cm)
            except RowProblem as problem:
                index.add_without_sample(place, place.problem(problem.cause, str(problem), LABEL))
            else:
                problems += (each for each in problems_within(sample, place, True) if each.cause != "empty")
                index.add(place, sample, problems, None, None)
            joined += len(rows) - 1
    index.query(f"DELETE FROM rows WHERE {RATED}", data_set, split)
    index.query("DROP TABLE rated")
    return joined


def drop_outranked(index: RowIndex, data_set: str, split: Split) -> None:
    """For SFT: leaves out each row whose prompt has a better-rated response."""
    # With max(), SQLite takes a group's other columns from the row that has the maximum.
    best = f"SELECT prompt, max(merit) AS most, id AS best FROM rows WHERE {RATED} GROUP BY prompt"
    worse = f"SELECT id, best FROM rows JOIN ({best}) USING (prompt) WHERE {RATED} AND merit < most"
    for row, other in index.query(worse, data_set, split, data_set, split).fetchall():
        place, message = index.place(row), f"{index.place(other)} has a better response to this prompt."
        index.add_without_sample(place, place.problem("outranked", message, LABEL))
