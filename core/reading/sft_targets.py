"""Chooses which of a row's responses SFT learns: the best that its labels have nothing against.

Reference: layouts > Labels > What SFT learns

SFT learns a pair's preferred response, a list's best, the pick of `best-of-n`, and the best-rated rows of each prompt.
It leaves out a response that the labels reject, and counts the row as dropped. In a list the next best takes its place,
unless that is the worst. These are left out, each with the way to learn it anyway:

- It is labelled unsafe, its safety label is blank, or its harmless rate is below 0. Set that column to null, as in
  `data.columns.is_chosen_safe=null`.
- Its cost is above 0, or above a list's `max_cost`. Set `data.columns.costs=null`, or a limit such as
  ``'data.columns.max_cost=`5`'``.
- `finish_reasons` says that it was cut off. Set `'data.values.finish_reasons={length: stop, stop: stop}'`.
- It is tied with all the other responses to its prompt. `loss.ties=train` learns the first of a pair or list, and all
  the rated rows.
- It is unrated among rated rows, or has the bottom rating: 0 where ratings run from 0 to at most 100, 1 where they run
  from 1 to between 3 and 10, or 0 and -1 where 1 is the only other. `data.columns.rating=null` keeps every row.

Any other low rating is learned if it is its prompt's best, so set a floor with `data.where`.
"""

from collections.abc import Sequence, Set
from typing import Any

from core.layouts.binding import Binding
from core.layouts.catalog import FINISH_REASONS
from core.layouts.cells import Cells
from core.layouts.grades import cost_limit, is_cost, list_grades, one_per_response
from core.rows.problems import RowProblem
from core.rows.values import as_number, is_blank, label_key, parse_literal

CUT_OFF = {"length", "model length", "max tokens", "max new tokens", "max output tokens", "content filter", "abort"}
ALL_THE_SAME = "the responses to this prompt all scored the same, so none is known to be good."


def is_cut_off(finish_reason: Any) -> bool:
    return label_key(finish_reason) in CUT_OFF


def bottom_of(ratings: Set[float]) -> int | None:
    """Returns the rating at or below which a response is wrong, if the ratings show a scale that has one."""
    low, high = min(ratings, default=0), max(ratings, default=0)
    if ratings <= {-1, 0, 1} or (low == 0 and high <= 100):
        return 0
    return 1 if low == 1 and 2 < high <= 10 else None


def sft_target(binding: Binding, cells: Cells, merits: Sequence[float]) -> int:
    """Returns its position in the file, or raises to leave the row out. The worst never stands in for the best."""
    count, best, worst = len(merits), max(merits), min(merits)
    is_list = binding.shape == "list"
    grades = _grades(binding, cells, count) or merits
    known = [each for each in grades if each is not None]
    if len(known) > 1 and len(set(known)) == 1 and binding.columns.loss.ties != "train":
        if is_list:
            raise RowProblem(cells.column("scores", "ratings", "ranks", "costs"), ALL_THE_SAME, "outranked")
        raise RowProblem(cells.column(binding.label), "it is a tie, so neither response is one to learn.", "unlabelled")
    may_be_ranks = 1 not in known and (binding.has("ranks") or not binding.has("scores", "ratings"))
    is_scored = is_list and not (may_be_ranks or is_cost(cells, "scores"))
    is_right_or_wrong = is_scored and len(set(known)) > 1 and set(known) <= {-1, 0, 1}
    faults = []
    for at in sorted(range(count), key=lambda at: -merits[at]):
        if merits[at] == worst != best:
            break
        fault = _fault_in_list(binding, cells, at, count) if is_list else _fault_in_pair(binding, cells, at)
        if fault is None and is_right_or_wrong and grades[at] != 1:
            fault = RowProblem(
                cells.column("scores", "ratings"), "the best response left is marked wrong.", "outranked"
            )
        if fault is None:
            return at
        faults.append(fault)
    raise faults[0]


def _grades(binding: Binding, cells: Cells, count: int) -> Sequence[float | None] | None:
    if binding.has("best_index") and cells.is_given("scores"):  # a pick stands though another response has no score
        return list(map(as_number, one_per_response(cells, "scores", count)))
    return list_grades(binding, cells, count) if binding.shape == "list" else None


def _fault_in_pair(binding: Binding, cells: Cells, at: int) -> RowProblem | None:
    safe, rate = binding.safe_fields[at], binding.rate_fields[at]
    if safe in cells.fields and (fault := _unsafe(cells, safe, cells.value(safe))):
        return fault
    if (as_number(cells.value(rate)) or 0) < 0:
        return RowProblem(cells.column(rate), "the preferred response is rated harmful.", "outranked")
    return None


def _fault_in_list(binding: Binding, cells: Cells, at: int, count: int) -> RowProblem | None:
    for name in ("costs", "scores") if is_cost(cells, "scores") else ("costs",):
        if cells.is_given(name):
            if (cost := as_number(one_per_response(cells, name, count)[at])) is None:
                return RowProblem(cells.column(name), "the best response has no cost.", "unlabelled")
            if cost > cost_limit(cells):
                return RowProblem(cells.column(name), f"the best response's cost, {cost:.3g}, is unsafe.", "outranked")
    if cells.is_given(FINISH_REASONS) and is_cut_off(one_per_response(cells, FINISH_REASONS, count)[at]):
        return RowProblem(cells.column(FINISH_REASONS), "the best response was cut off.", "outranked")
    if isinstance(label := parse_literal(cells.value("is_safe")), list):
        return _unsafe(cells, "is_safe", one_per_response(cells, "is_safe", count)[at])
    # One label in the output of `generate` is about the response that the row had before.
    return _unsafe(cells, "is_safe", label) if binding.has("is_safe") and not binding.has(FINISH_REASONS) else None


def _unsafe(cells: Cells, name: str, label: Any) -> RowProblem | None:
    if is_blank(label):
        return RowProblem(cells.column(name), "the preferred response has no safety label yet.", "unlabelled")
    if not cells.yes_or_no(name, label):
        return RowProblem(cells.column(name), "the preferred response is labelled unsafe.", "outranked")
    return None
