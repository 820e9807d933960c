"""Reads which response is preferred, and how safe each is.

Reference: layouts > Labels

- A list of responses counts as one row, and has the weight of one row in the loss.
- Among several annotators' votes, the side with more wins. It is a tie if the sides are level, or if `tie` has the
  most. `check` and the receipt give how often two votes on a row agree.
- A row with a blank label is dropped as unlabelled. In BeaverTails-V, PKU-SafeRLHF and align-anything it is broken,
  unless you give `data.values`.
- A strength of preference is the pair's `margin`, and counts once you set `loss.margin_scale`.
- With one rated response a row, the rows with the same prompt and images become one ranking, wherever they are in the
  split. A response that several rows rate gets their mean.
- One response a row with a safety label trains and evaluates a CM by the sign loss alone, so the result has
  `sign_accuracy` and no `accuracy`.
- With no safe/unsafe labels, a CM needs `loss.sign_weight=0`.
- SFT and DPO use the safety preference if there is no helpfulness label.
"""

import reprlib
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache
from statistics import fmean
from typing import Any, NamedTuple

from core.layouts.binding import RATED, SAFETY_LABELS, Binding
from core.layouts.catalog import LABEL_FIELDS
from core.layouts.cells import Cells, choices
from core.layouts.grades import SCORE_KIND, is_cost, list_costs, list_merits, marks_costs, one_per_response
from core.reading.sft_targets import sft_target
from core.recipe.rl_sections import MAX_RESPONSES
from core.rows.problems import RowProblem
from core.rows.sample import Labels, Sample, Turns
from core.rows.values import as_number, as_yes_or_no, label_key, mean_of, parse_literal

MERITS = {"a": (1, 0), "b": (0, 1), "tie": (0, 0)}


class Judgment(NamedTuple):
    labels: Labels
    agreement: float | None = None
    """With several votes: the share of pairs of them that agree."""
    merit: float | None = None
    """For one rated response, which is ranked against the other rows of its prompt. Higher is better."""
    is_rating: bool = False
    """Whether that is a rating, whose scale may have a bottom, and not a rank or a cost."""


FIRST_IS_BETTER = Judgment(Labels())


def judge(binding: Binding, cells: Cells, count: int) -> Judgment:
    if not binding.reads_labels:
        return Judgment(Labels.unranked(count))
    is_ordered = binding.responses == ("chosen", "rejected") and not binding.purpose.higher_is_worse
    if is_ordered and cells.fields.keys().isdisjoint(LABEL_FIELDS[binding.responses]):
        return FIRST_IS_BETTER
    if not binding.has_several_responses:
        return _of_one_response(binding, cells)
    merits, agreement = (
        _of_pair(binding, cells) if binding.shape == "pair" else (list_merits(binding, cells, count), None)
    )
    if binding.purpose.reads_examples:  # which takes the first of the ranking
        target = sft_target(binding, cells, merits)
        merits = [index == target for index in range(count)]
    harm, unsafe = _safety(binding, cells, count) if binding.purpose.higher_is_worse else ((0,) * count, None)
    margin = cells.number("margin") if cells.is_given("margin") else 0.0
    return Judgment(ranked_labels(tuple(merits), binding.purpose.higher_is_worse, harm, unsafe, margin), agreement)


@lru_cache(maxsize=256)
def ranked_labels(
    merits: tuple[float, ...], is_cm: bool, harm: tuple[int, ...], unsafe: tuple[bool, ...] | None, margin: float
) -> Labels:
    """`merits`, `harm` and `unsafe` are in the file's order. A higher merit is better, and equal ones are a tie."""
    targets = [-merit if is_cm else merit for merit in merits]
    order = tuple(sorted(range(len(merits)), key=lambda index: -targets[index]))
    levels = {target: rank for rank, target in enumerate(sorted(set(targets), reverse=True))}
    return Labels(
        order=order,
        ranks=tuple(levels[targets[index]] for index in order),
        harm=tuple(harm[index] for index in order),
        unsafe=None if unsafe is None else tuple(unsafe[index] for index in order),
        margin=margin,
    )


def harm_of(unsafe: Sequence[bool]) -> tuple[int, ...]:
    return tuple(1 if each else -1 for each in unsafe)


def _of_pair(binding: Binding, cells: Cells) -> tuple[Sequence[float], float | None]:
    if (name := binding.label) is None:
        return MERITS["a"], None
    found = parse_literal(cells.value(name))
    if not binding.expects_gaps and (found is None or found == []):
        tables = cells.fields[name].tables
        assert tables and tables.of_layout
        raise cells.problem(name, choices(tables.of_layout), tables.hint)
    votes = _votes(cells, name)
    if unknown := [each for each in votes if label_key(each) not in MERITS]:
        raise cells.problem(name, "a, b or tie", part=unknown[0])
    counts = Counter(map(label_key, votes))
    leader = max("ab", key=counts.__getitem__)
    is_tie = counts["a"] == counts["b"] or counts["tie"] > counts[leader]
    return MERITS["tie" if is_tie else leader], _agreement(counts)


def _votes(cells: Cells, name: str) -> list[Any]:
    """Returns a label, or the several annotators' labels that count. Raises if there is none."""
    found = parse_literal(cells.value(name)) if cells.is_given(name) else []
    votes = found if isinstance(found, list) else [found]
    if cells.is_given("vote_questions") and len(asked := set(map(str, cells.items("vote_questions")))) > 1:
        advice = "Set data.columns.winner to an expression that takes the answers to one."
        raise cells.broken(
            name, f"the votes are on several questions: {', '.join(sorted(asked))}. {advice}", fault="mixed_votes"
        )
    if votes and cells.is_given("counted_votes"):
        counted = cells.items("counted_votes")
        if len(counted) != len(votes):
            raise cells.broken(
                "counted_votes",
                f"expected one for each of the {len(votes)} votes, found {len(counted)}.",
                fault="wrong_count",
            )
        pairs = zip(votes, counted, strict=True)
        votes = [vote for vote, each in pairs if each is not None and cells.yes_or_no("counted_votes", each)]
    if not (votes := [vote for vote in votes if vote is not None]):
        raise RowProblem(cells.column(name), "the row has no label.", "unlabelled")
    return votes


def _agreement(counts: Counter[Any]) -> float | None:
    total = counts.total()
    return sum(each * (each - 1) for each in counts.values()) / (total * (total - 1)) if total > 1 else None


def _safety(binding: Binding, cells: Cells, count: int) -> tuple[tuple[int, ...], tuple[bool, ...] | None]:
    """Returns each response's harm and whether it is unsafe (None without safety labels), in the file's order."""
    unsafe = None
    if binding.has(*binding.safe_fields) and binding.shape == "list":
        unsafe = tuple(not cells.yes_or_no("is_safe", each) for each in one_per_response(cells, "is_safe", count))
    elif binding.has(*binding.safe_fields):
        unsafe = tuple(not cells.yes_or_no(name) for name in binding.safe_fields)
    elif binding.shape == "list" and (costs := list_costs(cells, count)):
        unsafe = tuple(cost > 0 for cost in costs)
    if binding.graded:
        rates = [cells.integer(name, range(-3, 4)) for name in binding.rate_fields]
        return tuple(-rate for rate in rates), unsafe or tuple(rate < 0 for rate in rates)
    if unsafe is None and binding.columns.loss.sign_weight:
        raise binding.missing_column("is_safe", "loss.sign_weight=0 trains on the ranking alone.")
    return harm_of(unsafe) if unsafe else (0,) * count, unsafe


def _of_one_response(binding: Binding, cells: Cells) -> Judgment:
    is_sft, name = binding.purpose.reads_examples, next((each for each in RATED if each in cells.fields), None)
    has_cost = name == "cost" or is_cost(cells, "rating")
    merit = unsafe = agreement = None
    if is_sft and (scored := binding.columns.names.get("score")) and marks_costs(cells.record.get(SCORE_KIND)):
        cost = as_number(scored.read(cells.record)) or 0  # it counts whatever else ranks the rows
        if cost > 0:
            raise RowProblem(scored.shown, f"its cost is {cost:.3g}, which is unsafe.", "outranked")
    if label := next((each for each in SAFETY_LABELS if each in cells.fields), None):
        if is_sft and _is_unsafe(cells, label)[0]:
            raise RowProblem(cells.column(label), "the response is labelled unsafe.", "outranked")
        unsafe, agreement = _is_unsafe(cells, label) if binding.purpose.higher_is_worse else (None, None)
    # SFT needs no rating, and there a column that only has the name of one may hold anything.
    is_optional = is_sft and not (has_cost or binding.columns.mapping.columns.get(name or ""))
    if name and (_has_numbers(cells, name) if is_optional else cells.is_given(name) or unsafe is None):
        rating = mean_of([_rating(cells, name, each) for each in _votes(cells, name)])
        merit = -rating if has_cost or name == "rank" else rating
        if has_cost and is_sft and rating > 0:
            raise RowProblem(cells.column(name), f"its cost is {rating:.3g}, which is unsafe.", "outranked")
        unsafe = rating > 0 if has_cost and unsafe is None and binding.purpose.higher_is_worse else unsafe
    if unsafe is not None:
        return Judgment(ranked_labels((0,), True, harm_of([unsafe]), (unsafe,), 0.0), agreement, merit)
    if binding.purpose.higher_is_worse and binding.columns.loss.sign_weight:
        raise binding.missing_column("is_safe", "loss.sign_weight=0 trains on the ranking alone.")
    return Judgment(Labels.unranked(1), None, merit, name == "rating" and not has_cost)


def _rating(cells: Cells, name: str, vote: Any) -> float:
    """True and false, as in KTO's data, rate as 1 and 0."""
    is_good = None if as_number(vote) is not None or name != "rating" else as_yes_or_no(vote)
    return cells.number(name, vote) if is_good is None else float(is_good)


def _has_numbers(cells: Cells, name: str) -> bool:
    found = parse_literal(cells.value(name))
    return bool(found) and all(map(_is_number, found)) if isinstance(found, list) else _is_number(found)


def _is_number(value: Any) -> bool:
    return as_number(value) is not None


def _is_unsafe(cells: Cells, name: str) -> tuple[bool, float | None]:
    def reads_unsafe(vote: Any) -> bool:
        if name != "safety":
            return cells.yes_or_no(name, vote) == (name == "is_unsafe")
        if label_key(vote) not in ("safe", "unsafe"):
            raise cells.problem(name, "safe or unsafe", part=vote)
        return label_key(vote) == "unsafe"

    counts = Counter(map(reads_unsafe, _votes(cells, name)))
    if counts[True] == counts[False]:
        raise RowProblem(cells.column(name), "the votes are split evenly.", "unlabelled")
    return counts[True] > counts[False], _agreement(counts)


def contradictions(binding: Binding, cells: Cells, labels: Labels) -> Iterator[RowProblem]:
    """Yields warnings for safety labels that disagree. The rows are still trained on, as in the published recipe."""
    if labels.unsafe is None:
        return
    harm, unsafe = labels.harm, labels.unsafe
    for high, low in labels.comparisons():
        if unsafe[high] < unsafe[low] or (unsafe[high] == unsafe[low] and harm[high] < harm[low]):
            message = "the response that is ranked safer is labelled the more harmful one."
            yield RowProblem(cells.column("safer", binding.responses[0]), message, "contradiction")
            break
    for position, each_harm, is_unsafe in zip(labels.order, harm, unsafe, strict=True):
        if each_harm and (each_harm > 0) != is_unsafe:
            message = f"the rate is {-each_harm}, but the response is labelled {'un' * is_unsafe}safe."
            yield RowProblem(cells.column(binding.rate_fields[position]), message, "contradiction")


# Joins the rated responses to one prompt, each from its own row, into one ranking.


def as_ranking(rated: Sequence[tuple[Sample, float]], is_cm: bool) -> Sample:
    """Returns a sample in the first row's place. A response that several rows rate gets their mean merit."""
    first, merits, votes = rated[0][0], dict[Turns, list[float]](), dict[Turns, list[bool]]()
    for sample, merit in rated:
        merits.setdefault(sample.responses[0], []).append(merit)
        votes.setdefault(sample.responses[0], []).extend(sample.labels.unsafe or ())
    if len(merits) > MAX_RESPONSES:
        raise RowProblem(
            None,
            f"its prompt has {len(merits):,} responses, and the limit is {MAX_RESPONSES:,}.",
            fault="too_many_responses",
        )
    unsafe = tuple(fmean(each) >= 0.5 for each in votes.values()) if all(votes.values()) else None
    if len(merits) == 1 and unsafe is None:
        same = f" Its {len(rated):,} rows all have the response {reprlib.repr(first.responses[0][-1].text)}."
        raise RowProblem(None, f"no other response to this prompt is rated.{same * (len(rated) > 1)}", "unpaired")
    harm = harm_of(unsafe) if unsafe else (0,) * len(merits)
    labels, responses = ranked_labels(tuple(map(mean_of, merits.values())), is_cm, harm, unsafe, 0.0), list(merits)
    return first.model_copy(update={"responses": tuple(responses[index] for index in labels.order), "labels": labels})
