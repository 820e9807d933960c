"""Ranks a list of responses by its scores, ratings, ranks or costs.

Reference: layouts > Labels > Scored rows

The output of `score` and `best-of-n` trains as it is, also where `generate` wrote the responses. A CM's scores come
with `"score_kind": "cost"`. For costs with no such mark, set `data.columns.costs=scores`, or `data.columns.cost=score`.

- With rewards, SFT learns the highest, and DPO prefers the higher. To an RM higher is better, and to a CM safer.
- With costs, SFT learns the lowest, if it is at most 0, and DPO prefers the lower. To an RM lower is better, and to a
  CM a cost above 0 is unsafe.
- With both, as from `best-of-n --cost`, SFT learns the pick, or else the highest within the limit. DPO ranks the
  responses within the limit by reward, and then the others by cost. An RM reads the rewards, and a CM the costs.

A scored pair is ranked by its scores only if it has no label, and `chosen` counts as one. A row that has a `reason` in
place of a score is dropped as unlabelled.
"""

from collections.abc import Sequence
from typing import Any

from core.layouts.binding import Binding
from core.layouts.cells import Cells
from core.layouts.mapping import setting
from core.rows.problems import Hint, RowProblem
from core.rows.values import as_number, is_blank, label_key, parse_literal

GRADES = {"scores": ("score", 1), "ratings": ("rating", 1), "ranks": ("rank", -1)}
"""For each column of grades: the equivalent key in a response object, and 1 if higher is better, else -1."""
OTHER_SCORES = ("overall_score", "reward")
"""The keys that score a response object where nothing in GRADES does."""
SCORE_KIND, COST = "score_kind", "cost"
"""The column and value with which `score` and `best-of-n` mark their scores as costs."""


def marks_costs(score_kind: Any) -> bool:
    return label_key(score_kind) in (COST, "costs")


def is_cost(cells: Cells, name: str) -> bool:
    """Whether a field has marked costs. The mark is about the column that `score` wrote, and no other."""
    if name not in cells.fields or SCORE_KIND not in cells.fields:
        return False
    keys, marks = cells.fields[name].column_keys, cells.fields[SCORE_KIND].column_keys
    is_scored = keys in (("score",), ("scores",)) or marks == tuple(f"{key}_{SCORE_KIND}" for key in keys)
    return is_scored and cells.is_given(name) and marks_costs(cells.value(SCORE_KIND))


def may_be_unmarked_costs(binding: Binding, cells: Cells) -> bool:
    """People's ratings are rarely negative. A model's scores are, and another program's CM leaves no mark."""
    if (
        not cells.is_given("scores")
        or binding.has(SCORE_KIND, "costs")
        or binding.columns.mapping.columns.get("scores")
    ):
        return False
    scores = parse_literal(cells.value("scores"))
    return isinstance(scores, list) and any((as_number(each) or 0) < 0 for each in scores)


def one_per_response(cells: Cells, name: str, count: int) -> list[Any]:
    if len(items := cells.items(name)) != count:
        raise cells.broken(
            name, f"expected one for each of the {count} responses, found {len(items)}.", fault="wrong_count"
        )
    return items


def list_costs(cells: Cells, count: int) -> list[float] | None:
    if is_cost(cells, "scores"):
        return _numbers(cells, "scores", count)
    return _numbers(cells, "costs", count) if cells.is_given("costs") else None


def cost_limit(cells: Cells) -> float:
    return cells.number("max_cost") if cells.is_given("max_cost") else 0.0


def list_merits(binding: Binding, cells: Cells, count: int) -> Sequence[float]:
    """Returns a number for each response, in the file's order. The better one's is higher."""
    name = binding.responses[0]
    if "best_index" in cells.fields and binding.purpose.reads_examples:
        if not cells.is_given("best_index"):
            raise RowProblem(cells.column("best_index"), "no response was picked.", "outranked")
        best = cells.integer("best_index", range(count))
        return [index == best for index in range(count)]
    if count < 2:
        raise cells.broken(name, "a preference needs at least two responses.", fault="one_response")
    merits = list_grades(binding, cells, count)
    if name == "ranked_responses":
        if merits and merits != sorted(merits, reverse=True):
            by_scores = Hint("To rank by those", setting("columns.responses", cells.column(name) or name))
            problem = "the order contradicts the responses' own scores. Remove them to keep the order."
            raise RowProblem(
                cells.column(name), problem, hints=[by_scores], suspect="label", fault="contradicted_label"
            )
        return [-index for index in range(count)]
    mapped = [each for each in (*GRADES, "costs") if binding.columns.mapping.columns.get(each)]
    is_marked = is_cost(cells, "scores") and "scores" in (mapped or GRADES)
    costs = list_costs(cells, count) if merits is None or is_marked or not binding.purpose.trains_reward else None
    if costs is None or (mapped and merits and not is_marked and "costs" not in mapped):
        if merits is None:
            raise _ungraded(binding, cells)
        return merits
    if merits is None or binding.purpose.higher_is_worse or is_marked:
        return [-cost for cost in costs]
    limit = cost_limit(cells)
    # As `best-of-n` chooses: the safe responses by their scores, and below them the others by their costs.
    keys = [(cost <= limit, merit if cost <= limit else -cost) for merit, cost in zip(merits, costs, strict=True)]
    levels = {key: level for level, key in enumerate(sorted(set(keys)))}
    return [levels[key] for key in keys]


def _numbers(cells: Cells, name: str, count: int) -> list[float]:
    grades = one_per_response(cells, name, count)
    has_own_table = cells.fields[name].tables is not None
    if any(map(is_blank, grades)) and (cells.is_given("reason") or has_own_table):
        raise RowProblem(cells.column(name), "a response has no score.", "unlabelled")
    return [cells.number(name, each) for each in grades]


def list_grades(binding: Binding, cells: Cells, count: int) -> list[float] | None:
    """Returns the responses' scores or ratings as the file has them, or their ranks negated."""
    name, given = binding.responses[0], binding.columns.mapping.columns
    responses = cells.items(name)
    objects = responses if all(isinstance(each, dict) for each in responses) else []
    mapped = [column for column in (*GRADES, "costs") if given.get(column)]
    for column, (key, sign) in GRADES.items():
        if cells.is_given(column) and column in (mapped or GRADES):
            return [sign * grade for grade in _numbers(cells, column, count)]
        if objects and not mapped and all(key in each for each in objects):
            return [sign * cells.number(name, each[key]) for each in objects]
    for key in OTHER_SCORES:
        if objects and not mapped and all(key in each for each in objects):
            return [cells.number(name, each[key]) for each in objects]
    return None


def _ungraded(binding: Binding, cells: Cells) -> RowProblem:
    if cells.is_given("reason") or (binding.expects_gaps and binding.has(*GRADES)):
        return RowProblem(cells.column(*GRADES, "responses"), "the responses have no scores.", "unlabelled")
    if binding.has("finish_reasons"):
        return RowProblem(
            cells.column("responses"), "the responses have no scores. `scorewright score` adds them.", fault="no_scores"
        )
    return binding.missing_column("scores", "Nothing else is known to rank the responses.")
