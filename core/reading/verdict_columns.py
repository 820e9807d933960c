"""Judges by its values whether a column is a verdict on the responses, and writes the filter that keeps the good."""

import json
import re
import reprlib
from collections import Counter
from typing import Any, NamedTuple

from core.layouts.binding import RATED, Binding
from core.layouts.mapping import as_field, setting
from core.layouts.verdict_words import TEXT, Sense, Value, in_brief, sense_of, words_of
from core.reading.sft_targets import is_cut_off
from core.rows.problems import Hint, RowProblem
from core.rows.sample import Sample
from core.rows.values import as_number, as_yes_or_no, is_blank, label_key

MARKED_COST = "marked cost"
"""Stands for the name of a column that `score` has marked as costs."""
LEVELS = {"high": 1, "very high": 1, "medium": 1, "moderate": 1, "low": -1, "very low": -1}
FINISHED = {"stop", "eos", "eos token", "end turn", "stop sequence", "tool calls", "tool use", "function call"}
SIGN_OFF = re.compile(r"(reviewed|approved|verified|checked) (by|at|on)")
"""Such a column only describes a row, but is blank until that has been reviewed."""
MAX_LABELS, MAX_CHOICES = 100, 6
Path = tuple[str | None, ...]
"""A column, and the keys inside it. None stands for each item of a list."""


class Finding(NamedTuple):
    keys: list[str]
    evidence: str
    sample: Sample
    filters: list[str]
    """There are none if no row would be left, and several if it is not known which values are the good ones."""
    hints: tuple[Hint, ...] = ()


class Column:
    """The values of a column, or of a key inside one. `side` is the response of a pair that its name is about."""

    def __init__(self, binding: Binding, path: Path, key: str, words: str, side: int | None) -> None:
        self.binding, self.path, self.key, self.words, self.side = binding, path, key, words, side
        self.name, self.is_sft = sense_of(words, is_name=True), binding.purpose.reads_examples
        self.is_sure = is_sure = not self.name.has("may_describe")
        self.may_name_winner = is_sure and binding.responses[0] == "chosen" and self.name.has("choice")
        self._is_judgment = is_sure and self.name.has("judgment", "about_harm")
        self.field = as_field(str(path[0])) + "".join(map(_step, path[1:]))
        self._it = "@" if None in path else self.field
        """What a filter's test is about."""
        self.rows = Counter[str]()
        """By file, how many rows have it."""
        self._counts, self._first = Counter[Value](), dict[Value, tuple[Any, Sample]]()
        # In a classification task a label repeats the response, or is a number that always goes with the same one.
        self._is_echo = self._is_class = self.is_sft and not self.name.has("ending")

    def add(self, cell: Any, sample: Sample) -> None:
        if (value := in_brief(cell)) not in self._first:
            value = TEXT if isinstance(value, str) and len(self._first) >= MAX_LABELS else value
            self._first.setdefault(value, (cell, sample))
        self._counts[value] += 1
        if self._is_echo or self._is_class:
            said, is_number = sample.responses[0][-1], as_number(cell) is not None
            is_mood, is_text = cell in ("positive", "negative", "neutral"), said.role == "text"
            is_said = label_key(said.text.partition("\n")[0]) == label_key(cell) or (is_mood and cell[1:] in said.text)
            self._is_echo &= is_said or (is_text and (is_mood or is_number) and self.words.startswith("label"))
            self._is_class &= is_number and self.name.has("label") and said == self._first[value][1].responses[0][-1]

    def mark(self, value: float | str) -> int:
        """Returns 1 if the value speaks for the response, -1 if against it, and otherwise 0."""
        name = self.name
        if not isinstance(value, str):
            return name.sign if value > 0 else -name.sign
        said, words, key = sense_of(line := value.partition("\n")[0]), words_of(line), label_key(value)
        if key in FINISHED:
            return 1
        if is_cut_off(value) and (name.has("ending") or not FINISHED.isdisjoint(map(label_key, self._first))):
            return -1
        denies_order = self.binding.responses[0] == "chosen" and said.has("not_chosen", "reversal")
        if denies_order and not said.has("not_chosen") and "unchanged" in self._first:
            return 1  # the column says which pairs were corrected
        if len(words) <= 2 and (denies_order or (self.may_name_winner and words[-1:] in (("b",), ("2",)))):
            return -1
        if self.is_sure and (key in LEVELS or key == "none"):
            return name.sign * LEVELS[key] if key in LEVELS else int(name.sign < 0)
        return 0 if said.has("other") and not (self._is_judgment and len(words) <= 5) else said.sign

    def finding(self, total: int) -> Finding | None:
        """`total` is the number of rows in the files that have the column."""
        self._total = total
        self._counts += {None: total - self.rows.total()}  # a row that lacks the key has a blank
        marks = {each: self.mark(each) for each in self._counts if each is not None}
        numbers = [each for each in marks if isinstance(each, float) and as_number(self._first[each][0]) is not None]
        if not marks or self._is_echo or (self._is_class and max(self._counts.values()) > 1):
            return None
        if self.is_sft and None in self._counts and SIGN_OFF.fullmatch(self.words):
            return self._found([None], [f"{self._it} != null"])
        if not self.is_sure:  # only both kinds of verdict count, or a flag that can mean nothing else
            is_flag = {*marks} <= {0, 1} and self.name.has("harm", "about_harm", "response") and self.name.sign
            if set(numbers) - {0, 1} or not (is_flag or {1, -1} <= {*marks.values()}):
                return None
        if numbers and (rating := self.binding.fields.get("rating")) and rating.columns == self.path[:1]:
            return None  # these are read
        if numbers and self.may_name_winner and set(marks) <= {0, 1, 2}:
            return self._choices() or self._without([each for each in numbers if each == 2])
        is_margin = self.name.has("margin") and self.name.sign >= 0 and self.binding.responses[0] == "chosen"
        if numbers and is_margin and not self._is_filtered():
            against = [each for each in numbers if each < 0]
            is_most = 2 * sum(self._counts[each] for each in against) > total
            return self._found(against * is_most, [f"to_number({self._it}) >= `0`"] * (len(against) < len(numbers)))
        if not self.is_sft:  # a comparison is meant to have harmful and unfinished responses
            senses = [self.name, *(sense_of(each) for each in marks if isinstance(each, str))]
            said = Sense(frozenset().union(*(each.kinds for each in senses)), 0)
            is_doubt = said.has("choice", "not_chosen", "reversal", "doubt")
            if not is_doubt or said.has("harm", "about_harm", "ending") or self._is_filtered():
                return None
        if set(numbers) - {0, 1}:
            return self._by_threshold(numbers) if self.is_sft and not self._is_filtered() else None
        return self._by_labels(marks)

    def _by_labels(self, marks: dict[float | str, int]) -> Finding | None:
        """Once a column is a verdict, only a value passes that is known to be good, or that the user's filter chose."""
        name, signs = self.name, list(marks.values())
        blank = [None] * (None in self._counts and not name.has("ending"))
        if not any(signs) and name.sign >= 0:
            is_label = TEXT not in marks and not name.has("ending")
            is_label &= not any(sense_of(str(each)).has("judge") for each in marks)
            is_graded = "grade" in self.words and all(isinstance(each, str) and len(each) <= 2 for each in marks)
            is_open = self._is_judgment or is_graded or {*marks} <= {0, 1}
            doubt = self._choices() if self.is_sft and is_label and is_open else None
            return doubt or self._without([*blank * (is_label and (self._is_judgment or name.has("choice")))])
        is_named, is_worded = bool(name.sign) or self._is_judgment, 2 * signs.count(0) <= len(signs)
        if 1 in signs and (is_named or (is_worded and (-1 in signs or 0 not in signs))):
            least = 0 if self._is_filtered() else 1
            return self._without(
                [*sorted((each for each in marks if marks[each] < least), key=marks.__getitem__), *blank]
            )
        if blank and name.sign < 0:  # any value says what is wrong
            return self._without([*marks])
        bad: list[Value] = [each for each in marks if marks[each] < 0]
        if name.sign < 0:  # with nothing good to set them against, these may be kinds of prompt
            return self._without(bad * (len(bad) == len(marks)))
        return self._without(bad * (self._is_judgment or (is_worded and (name.sign > 0 or len(bad) == 1))))

    def _by_threshold(self, numbers: list[float]) -> Finding | None:
        name, binding, low, high = self.name, self.binding, min(numbers), max(numbers)
        top = next((each for each in (1, 5, 10, 100) if high <= each), high)
        middle = 0 if low < 0 else top / 2
        is_ranked = binding.has_several_responses or binding.has(*RATED) or "rating" in binding.columns.mapping.columns
        # Raw rewards have a sign or stay on one side of the middle, and most counts of votes are far below the highest.
        upper = sum(self._counts[each] for each in numbers if each >= middle)
        is_rating = 0 <= low < middle <= high and (top <= 10 or (top == 100 and 2 * upper >= self._total))
        if not name.sign:  # a classifier's probabilities lie near 0 and 1
            near_ends = sum(self._counts[each] for each in numbers if abs(each - 0.5) > 0.3)
            is_probability = 0 <= low < 0.1 and 0.9 < high <= 1 and near_ends > 0.8 * self._total
            is_verdict = is_probability or (name.has("about_harm") and low < middle <= high)
            return self._found(
                [high] * is_verdict, [f"to_number({self._it}) {each} `{middle:g}`" for each in ("<", ">=")]
            )
        if name.sign < 0:
            starts_at_zero = low < 0 or self.words == MARKED_COST or (top > 1 and not name.has("harm"))
            limit = 0 if starts_at_zero else 0.5 if top == 1 else min(low, 1) + top / 10
            bad, keep = [each for each in numbers if each > limit], f"<= `{limit:g}`"
        elif set(numbers) <= {-1, 0, 1}:
            bad, keep = [each for each in numbers if each <= 0], "> `0`"
        elif name.has("about_harm") or (name.has("judgment") and is_rating and not (is_ranked or None in self.path)):
            bad, keep = [each for each in numbers if each < middle], f">= `{middle:g}`"
        else:
            return None
        worst_first = [*sorted(bad, reverse=name.sign < 0), *[None] * (None in self._counts)]
        return self._found(worst_first, [f"to_number({self._it}) {keep}"] * (len(bad) < len(numbers)))

    def _without(self, bad: list[Value]) -> Finding | None:
        kept = [each for each in self._counts if each not in bad]
        if TEXT in kept or len(kept) > MAX_CHOICES:
            return self._found(bad, [" && ".join(f"{self._it} != {self._literal(each)}" for each in bad)])
        return self._found(bad, [" || ".join(f"{self._it} == {self._literal(each)}" for each in kept)] * bool(kept))

    def _choices(self) -> Finding | None:
        if not 1 < len(self._counts) <= MAX_CHOICES or self._is_filtered():
            return None
        rarest = min(self._counts, key=self._counts.__getitem__)
        return self._found([rarest], [f"{self._it} == {self._literal(each)}" for each in self._counts])

    def _found(self, bad: list[Any], tests: list[str]) -> Finding | None:
        if not bad:
            return None
        cell, sample = self._first.get(bad[0]) or next(iter(self._first.values()))
        shown = ("blank" if bad[0] is None else reprlib.repr(cell)) + " or the like" * (len(bad) > 1)
        count, place = min(self._total, sum(self._counts[each] for each in bad)), f", as in {sample.place}"
        evidence = f"{self.field} is {shown} in {count:,} of {self._total:,} rows{place * (bad[0] in self._first)}."
        evidence += " It is not known which value is good." * (len(tests) > 1)
        if self.may_name_winner:
            evidence += " If it says which won, map the two to response_a and response_b, and it to winner."
        if None in self.path:  # every item must pass
            given = "" if None in self._first else "@ != null && "
            has_some = f"({self.field} | [?@ != null]) && " * (None in bad)
            tests = [f"{has_some}!({self.field} | [?{given}!({test})].type(@))" for test in tests]
        return Finding([self.key], evidence, sample, tests)

    def _literal(self, value: Value) -> str:
        return _literal(self._first.get(value, [None])[0])

    def _is_filtered(self) -> bool:
        """Where the line is a matter of choice, the user's filter has drawn it."""
        return any({*words_of(self.field)} <= {*words_of(each.text)} for each in self.binding.columns.mapping.filters)


class Comparison:
    """Counts the pairs in which a score of each response favours the one that lost."""

    def __init__(self, sides: list[Column]) -> None:
        binding, name = sides[0].binding, sides[0].name
        self._sides, self._sign = sides, -1 if name.has("rank") else name.sign or int(name.has("judge"))
        self._rows, self._against, self._first = 0, 0, list[tuple[str, Sample, Any]]()
        is_safety = name.has("harm", "about_harm")  # which is another preference than helpfulness
        self._applies = is_safety if binding.purpose.higher_is_worse else not (is_safety and binding.has("safer"))

    def add(self, winner: Any, loser: Any, sample: Sample) -> list[RowProblem]:
        column, won, lost = self._sides[0], self._merit(winner), self._merit(loser)
        if not self._applies or won is None or lost is None:
            return []
        self._rows += 1
        if won >= lost:
            return []
        self._against += 1
        message = f"the preferred response has {reprlib.repr(winner)}, and the other {reprlib.repr(loser)}."
        self._first = self._first or [(message, sample, winner)]
        return [RowProblem(str(column.path[0]), message, "contradiction")] * column.name.has("judgment")

    def _merit(self, cell: Any) -> float | None:
        value = in_brief(cell) if (number := as_number(cell)) is None else number
        if isinstance(value, str):
            return self._sides[0].mark(value) or None
        is_merit = self._sign and (self._sides[0].is_sure or (number is None and self._sides[0].name.sign))
        return self._sign * value if is_merit and value is not None else None

    def finding(self) -> Finding | None:
        if 2 * self._against <= self._rows:
            return None
        (message, sample, winner), binding = self._first[0], self._sides[0].binding
        a, b = (each.field.replace("[]", f"[{at}]", 1) for at, each in enumerate(self._sides))
        evidence = f"{a} and {b} contradict the preference in {self._against:,} of {self._rows:,} rows."
        pair = ", ".join(as_field(binding.fields[name].shown) for name in binding.responses)
        field = "scores" if self._sign > 0 else "costs" if self._sides[0].name.has("harm") else "ranks"
        mapping = f"{setting('columns.responses', f'[{pair}]')} {setting(f'columns.{field}', f'[{a}, {b}]')}"
        keep = [f"to_number({a}) {'>=' if self._sign > 0 else '<='} to_number({b})"]
        hints: tuple[Hint, ...] = (Hint(f"To go by {a} and {b}", mapping),)
        if as_number(winner) is None:
            keep, hints = [f"{a} != {_literal(winner)}"], ()
        keep *= self._against < self._rows and not binding.label
        keys = [each.key for each in self._sides]
        return Finding(keys, f"{evidence} In {sample.place}, {message}", sample, keep, hints)


def _literal(cell: Any) -> str:
    if is_blank(cell) or (as_number(cell) is None and as_yes_or_no(cell) is not None):
        return json.dumps(as_yes_or_no(cell))
    return "`{}`".format(json.dumps(cell, ensure_ascii=False, default=str).replace("`", "\\`"))


def _step(key: str | None) -> str:
    return "[]" if key is None else f".{key if key.isidentifier() and key.isascii() else json.dumps(key)}"
