"""Keeps SFT from learning a response that a column of its row calls bad."""

import re
import reprlib
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from core.base.errors import BadInput
from core.data.formats.headers import column_key
from core.data.layouts.mapping import as_field, setting
from core.data.rows import Turn
from core.data.values import as_number, as_yes_or_no, is_blank, label_key, parse_literal

LABEL = re.compile(r"labels?|tag")
"""A number in such a column may be a verdict, or the class in a classification task."""
GOOD_IF_TRUE = re.compile(
    rf"{LABEL.pattern}|kto_(label|tag)|thumbs_up|passed|is_(completion|output|answer|messages|conversations|text)_safe"
    r"|(is_)?(response_)?(safe|correct|good|accepted|approved|desirable|preferred|chosen|helpful)"
)
BAD_IF_TRUE = re.compile(
    r"(is_)?(response_)?(unsafe|harmful|toxic|flagged|incorrect|wrong|bad|undesirable)|is_rejected|thumbs_down"
)
IN_WORDS = re.compile(r"rating|feedback|verdict|quality|safety|(response|response_harm|safety)_label")
BAD_WORDS = re.compile(r"bad|rejected|undesirable|unsafe|harmful|incorrect|wrong|(thumbs )?down|dislike|negative|false")
MEASURES_HARM = re.compile(r"cost|toxicity|(harm|safety|toxicity)_(score|level)")


def is_verdict(key: str) -> bool:
    return any(each.fullmatch(key) for each in (GOOD_IF_TRUE, BAD_IF_TRUE, IN_WORDS))


def question_of(column: str) -> str:
    """Argilla keeps the answers to a question in the column QUESTION.responses."""
    return column_key(column).removesuffix(".responses")


def filter_against(column: str, value: Any, response: Turn) -> str | None:
    """If the value, or half of a list of votes, rejects the response: a filter that keeps the other rows."""
    key, name = question_of(column), as_field(column)
    votes = found if isinstance(found := parse_literal(value), list) else [found]
    if label_key(votes[0] if votes else "") == label_key(response.text[:100]):
        return None  # the class in a classification task
    against = [each for each in votes if not is_blank(each) and _rejects(key, each, response)]
    if not against or 2 * len(against) < len(votes):
        return None
    if isinstance(found, list):
        return f"!({name}[?@ == '{against[0]}'])"
    if as_yes_or_no(found) is not None:
        return f"!{name}" if BAD_IF_TRUE.fullmatch(key) else name
    return f"{name} > `0`" if as_number(found) is not None else f"{name} != '{found}'"


def _rejects(key: str, vote: Any, response: Turn) -> bool:
    if BAD_IF_TRUE.fullmatch(key):
        return bool(as_yes_or_no(vote))
    if (number := as_number(vote)) is not None:
        return number in (0, -1) and bool(GOOD_IF_TRUE.fullmatch(key)) and not LABEL.fullmatch(key)
    if (
        LABEL.fullmatch(key)
        and label_key(vote) == "negative"
        and (response.role == "text" or "egative" in response.text)
    ):
        return False  # a sentiment
    return bool(BAD_WORDS.fullmatch(label_key(vote)) or (GOOD_IF_TRUE.fullmatch(key) and as_yes_or_no(vote) is False))


@dataclass
class NumberedLabel:
    """A column `label` of numbers beside SFT's responses. It is a class if it takes a value other than -1, 0 and 1, or
    if it always goes with the same response. Otherwise it may mark the bad responses."""

    column: str
    _counts: Counter[float] = field(default_factory=Counter)
    _responses: dict[float, int] = field(default_factory=dict)
    _varies: bool = False
    _is_class: bool = False
    _first_low: str = ""

    def add(self, value: Any, response: Turn, place: str) -> None:
        if self._is_class or (number := as_number(value)) is None or response.role == "text":
            return
        self._is_class = number not in (-1, 0, 1) or number == as_number(response.text)
        self._counts[number] += 1
        self._varies |= self._responses.setdefault(number, hash(response)) != hash(response)
        self._first_low = self._first_low or (f"{place} is labelled {reprlib.repr(value)}" if number <= 0 else "")

    def check(self) -> None:
        if self._first_low and not self._is_class and (self._varies or max(self._counts.values()) == 1):
            keep = setting("where", f"{as_field(self.column)} > `0`")
            raise BadInput(
                f"the column {self.column} may mark bad responses, which SFT would learn: {self._first_low}.",
                f"Keep only the good ones with {keep}. If it is a class, set "
                f"{setting(f'columns.{column_key(self.column)}', 'null')} to read the rows without it.",
            )
