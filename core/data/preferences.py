"""Reads which response is preferred, and how safe each is."""

from collections.abc import Iterator
from typing import Any

from core.data.cells import Cells
from core.data.problems import RowProblem
from core.data.rows import Labels
from core.data.schemas import ALIGN_ANYTHING, LIST, READS_PROMPTS, SAFER, Layout

GRADES = {"scores": ("score", 1), "ratings": ("rating", 1), "ranks": ("rank", -1)}
"""For each column of grades: the equivalent key in a response object, and 1 if higher is better, else -1."""


def read_labels(layout: Layout, cells: Cells, count: int) -> Labels:
    if layout.purpose in ("score", *READS_PROMPTS) or layout.schema.shape not in ("pair", "list"):
        return Labels.unranked(count)
    merits = _pair_merits(layout, cells) if layout.schema.shape == "pair" else _list_merits(layout, cells, count)
    targets = [-merit if layout.purpose == "cm" else merit for merit in merits]
    order = tuple(sorted(range(count), key=lambda index: -targets[index]))
    levels = sorted(set(targets), reverse=True)
    harm, unsafe = _safety(layout, cells, count) if layout.purpose == "cm" else ([0] * count, None)
    return Labels(
        order=order,
        ranks=tuple(levels.index(targets[index]) for index in order),
        harm=tuple(harm[index] for index in order),
        unsafe=None if unsafe is None else tuple(unsafe[index] for index in order),
        margin=cells.number("margin") if cells.is_given("margin") else 0.0,
    )


def _pair_merits(layout: Layout, cells: Cells) -> list[float]:
    """Returns a number for each response, in the file's order. The preferred one's is higher, and a tie's are equal."""
    first, label = layout.schema.first_id, layout.label
    if first is None or label is None:
        return [1, 0]
    if label == ALIGN_ANYTHING.helpful_id:
        is_tie = str(cells.value(label)).strip().lower() in ("tie", "equal", "same")
        if is_tie or cells.number(label) not in (1, 2):
            return [0, 0]
    other = 1 - first
    advice = f"Ids that start at {other} go with the columns response_{other} and response_{other + 1}."
    return [1, 0] if cells.integer(label, range(first, first + 2), advice) == first else [0, 1]


def _list_merits(layout: Layout, cells: Cells, count: int) -> list[float]:
    name = layout.schema.responses[0]
    if count < 2:
        raise cells.fault(name, "a preference needs at least two responses.")
    if layout.schema != LIST:
        return [-index for index in range(count)]
    responses = cells.items(name)
    for column, (key, sign) in GRADES.items():
        if cells.is_given(column):
            return [sign * cells.number(column, grade) for grade in _one_per_response(cells, column, count)]
        if all(isinstance(each, dict) and key in each for each in responses):
            return [sign * cells.number(name, each[key]) for each in responses]
    advice = "Add scores (higher is better) or ranks (lower is better). If the best comes first, set "
    raise layout.missing_column("scores", f"{advice}data.columns.ranked_responses={layout.columns[name]}.")


def _one_per_response(cells: Cells, name: str, count: int) -> list[Any]:
    if len(items := cells.items(name)) != count:
        raise cells.fault(name, f"expected one for each of the {count} responses, found {len(items)}.")
    return items


def _safety(layout: Layout, cells: Cells, count: int) -> tuple[list[int], list[bool] | None]:
    """Returns each response's harm and whether it is unsafe (None without safety labels), in the file's order."""
    schema, unsafe = layout.schema, None
    if schema.safe_columns[0] in layout.columns and schema.shape == "list":
        unsafe = [not cells.yes_or_no("is_safe", each) for each in _one_per_response(cells, "is_safe", count)]
    elif schema.safe_columns[0] in layout.columns:
        unsafe = [not cells.yes_or_no(name) for name in schema.safe_columns]
    if layout.graded:
        rates = [cells.integer(name, range(-3, 4)) for name in schema.rate_columns]
        return [-rate for rate in rates], unsafe or [rate < 0 for rate in rates]
    return [1 if each else -1 for each in unsafe] if unsafe else [0] * count, unsafe


def contradictions(layout: Layout, labels: Labels) -> Iterator[RowProblem]:
    """Yields warnings for safety labels that disagree. The rows are still trained on, as in the published recipe."""
    if labels.unsafe is None:
        return
    harm, unsafe, columns = labels.harm, labels.unsafe, layout.columns
    for high, low in labels.comparisons():
        if unsafe[high] < unsafe[low] or (unsafe[high] == unsafe[low] and harm[high] < harm[low]):
            column = columns.get(SAFER, columns[layout.schema.responses[0]])
            yield RowProblem(column, "the response that is ranked safer is labelled the more harmful one.")
            break
    for position, each_harm, is_unsafe in zip(labels.order, harm, unsafe, strict=True):
        if each_harm and (each_harm > 0) != is_unsafe:
            column = columns[layout.schema.rate_columns[position]]
            yield RowProblem(column, f"the rate is {-each_harm}, but the response is labelled {'un' * is_unsafe}safe.")
