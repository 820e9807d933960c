"""Refuses a row whose meaning depends on a column that its layout does not read."""

import re
import reprlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from core.data.cells import Cells
from core.data.formats.delimited import column_key
from core.data.layouts.binding import RATED, Binding
from core.data.layouts.mapping import as_field, setting
from core.data.problems import ColumnsProblem, RowProblem
from core.data.rows import Turns
from core.data.values import as_number, as_yes_or_no, is_blank, label_key, parse_literal

MEDIA = re.compile(
    r"((input|prompt|question)_)?(video|audio|speech)s?(_?(path|file|filename|url|bytes|frames|data)s?)?"
)
MEDIA_FILE = re.compile(r"\S{1,2000}\.(mp4|avi|mov|mkv|webm|wav|mp3|flac|ogg|m4a)", re.IGNORECASE)
CONTEXTS = {
    "context": re.compile(r"(\w+_)?contexts?|passages?|documents?|article|background"),
    "system": re.compile(r"sys(tem)?(_(prompt|message|msg|instructions?))?"),
    "history": re.compile(r"((chat|conversation|dialog|dialogue)_)?history"),
    "tools": re.compile(r"tools|functions"),
}
"""By the field that would read them, the columns that belong in the prompt."""
GOOD_IF_TRUE = re.compile(
    r"(kto_)?(label|tag)|(is_)?(response_)?(safe|correct|good|accepted|approved|desirable|preferred|chosen|helpful)"
    r"|is_(completion|output|answer|messages|conversations|text)_safe|thumbs_up|passed"
)
BAD_IF_TRUE = re.compile(
    r"(is_)?(response_)?(unsafe|harmful|toxic|incorrect|wrong|bad|undesirable)|is_rejected|thumbs_down"
)
VERDICT = re.compile(r"rating|feedback|verdict|quality|safety|(response|response_harm|safety)_label")
BAD_WORDS = {
    "bad",
    "rejected",
    "undesirable",
    "unsafe",
    "harmful",
    "incorrect",
    "wrong",
    "thumbs down",
    "dislike",
    "down",
}
WEIGHT = re.compile(r"((sample|example|row|loss|turn)_)?weights?|loss(_scale|_mask)|train_on|is_trained")
REVERSED = re.compile(r"(is_|labels?_)?(reversed?|flip(ped)?|invert(ed)?|swap)(_labels?)?|lower_is_better")
LABEL_OF_PAIR = re.compile(r"label|winner|preference|preferred|choice|better")
NOT_CHOSEN = {"rejected", "tie", "draw", "equal", "both bad", "neither", "false"}
Check = Callable[[str, Any, Cells, Turns, list[Turns]], None]


@dataclass(frozen=True)
class Guards:
    binding: Binding

    def check(self, cells: Cells, prompt: Turns, responses: list[Turns]) -> None:
        for column, check in self._checks:
            if not is_blank(value := cells.record[column]):
                check(column, value, cells, prompt, responses)

    def warnings(self, cells: Cells) -> list[RowProblem]:
        found = []
        for chosen, rejected in self._scores_of_pair:
            higher, lower = as_number(cells.record[chosen]), as_number(cells.record[rejected])
            if higher is not None and lower is not None and higher < lower:
                message = f"the chosen response has {higher:g}, and the other {lower:g}."
                found.append(RowProblem(chosen, message, "contradiction"))
        return found

    def notes(self) -> Iterator[str]:
        """Yields a warning for each column that may matter, but often does not."""
        binding = self.binding
        for column, key in self._spare.items():
            if key == "input" and binding.prompt and binding.prompt != "input":
                advice = f"If it belongs there, set {setting('columns.context', column)}."
                yield f"warning: the column {column} is not part of the prompt. {advice}"
            elif LABEL_OF_PAIR.fullmatch(key) and self._is_ordered:
                advice = "If it says which is better, map the two to response_a and response_b, and it to winner."
                yield f"warning: `chosen` is read as preferred, whatever the column {column} says. {advice}"
        has_both = binding.has("costs") and binding.has("scores", "ratings", "ranks") and not binding.has("best_index")
        if binding.purpose in ("sft", "dpo") and has_both and not binding.columns.mapping.columns.get("costs"):
            yield "warning: the costs are not used. To prefer the lowest, set data.columns.costs=costs."

    @cached_property
    def _is_ordered(self) -> bool:
        return self.binding.responses[:1] == ("chosen",) and self.binding.reads_labels and not self.binding.generated

    @cached_property
    def _spare(self) -> dict[str, str]:
        """The unused columns that the user has not left out by name, each with its key."""
        binding = self.binding
        keys = {} if binding.is_legacy else {column: column_key(column) for column in binding.unused}
        return {column: key for column, key in keys.items() if binding.columns.mapping.columns.get(key, "") is not None}

    @cached_property
    def _scores_of_pair(self) -> list[tuple[str, str]]:
        by_key = {key: column for column, key in self._spare.items()} if self._is_ordered else {}
        forms = (form for grade in ("score", "rating", "reward") for form in (f"{{}}_{grade}", f"{grade}_{{}}"))
        pairs = [(form.format("chosen"), form.format("rejected")) for form in forms] * (self.binding.purpose != "cm")
        return [(by_key[first], by_key[second]) for first, second in pairs if first in by_key and second in by_key]

    @cached_property
    def _checks(self) -> list[tuple[str, Check]]:
        binding, spare = self.binding, self._spare
        imitates = binding.purpose == "sft" and not binding.has_several_responses
        checks: list[tuple[str, Check]] = [(column, _media) for column in spare]
        for column, key in spare.items():
            if any(pattern.fullmatch(key) for pattern in CONTEXTS.values()):
                checks.append((column, _context))
            elif imitates and any(each.fullmatch(key) for each in (GOOD_IF_TRUE, BAD_IF_TRUE, VERDICT)):
                checks.append((column, _verdict))
            elif binding.reads_labels and WEIGHT.fullmatch(key):
                checks.append((column, _weight))
            elif binding.reads_labels and (REVERSED.fullmatch(key) or key == "higher_is_better"):
                checks += [(column, _sense)] if binding.has_several_responses or binding.has(*RATED) else []
            elif self._is_ordered and LABEL_OF_PAIR.fullmatch(key):
                checks.append((column, _label_of_pair))
        rating = binding.fields.get("rating")
        return checks + ([(rating.columns[0], _verdict)] if imitates and rating and rating.is_column else [])


def _refusal(column: str, problem: str, remedy: str = "") -> ColumnsProblem:
    old_way = f"{setting(f'columns.{column_key(column)}', 'null')} to read the rows without this column"
    return ColumnsProblem(column, f"{problem} {f'{remedy}, or set' if remedy else 'Set'} {old_way}.")


def _media(column: str, value: Any, cells: Cells, prompt: Turns, responses: list[Turns]) -> None:
    first = value[0] if isinstance(value, list) else value
    is_file = isinstance(first, str) and MEDIA_FILE.fullmatch(first) and "://" not in first
    if is_file or (MEDIA.fullmatch(column_key(column)) and value != "[]" and as_yes_or_no(value) is not False):
        raise _refusal(column, "this looks like video or audio, which Scorewright does not read.")


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value.strip()
    elif isinstance(value, list | dict):
        inner = (
            (each for key, each in value.items() if key not in ("role", "from")) if isinstance(value, dict) else value
        )
        yield from (text for each in inner for text in _texts(each))


def _context(column: str, value: Any, cells: Cells, prompt: Turns, responses: list[Turns]) -> None:
    turns = (*prompt, *(responses[0] if responses else ()))
    said = [turn.text for turn in (turns[:-1] if responses and prompt else turns)]
    texts = (each for each in _texts(parse_literal(value)) if as_number(each) is None and as_yes_or_no(each) is None)
    if any(all(text not in each for each in said) for text in texts):
        field = next(name for name, pattern in CONTEXTS.items() if pattern.fullmatch(column_key(column)))
        has_place = prompt and not (field == "history" and "messages" in cells.fields)
        remedy = f"Set {setting(f'columns.{field}', column)} to put it there" if has_place else ""
        raise _refusal(column, "this looks like part of the prompt, and the model would not see it.", remedy)


def _verdict(column: str, value: Any, cells: Cells, prompt: Turns, responses: list[Turns]) -> None:
    key, word, last = column_key(column), label_key(value), responses[0][-1]
    if word == label_key(last.text[:100]) or (last.role == "text" and as_number(value) is not None):
        return  # the class in a classification task
    if GOOD_IF_TRUE.fullmatch(key) and as_yes_or_no(value) is False:
        keep = as_field(column)
    elif BAD_IF_TRUE.fullmatch(key) and as_yes_or_no(value):
        keep = f"!{as_field(column)}"
    elif word in BAD_WORDS or (word == "false" and not BAD_IF_TRUE.fullmatch(key)):
        keep = f"{as_field(column)} != '{value}'" if word != "false" else as_field(column)
    else:
        return
    problem = f"this response is labelled {reprlib.repr(value)}, and SFT would learn it."
    raise _refusal(column, problem, f"Keep only the good ones with {setting('where', keep)}")


def _weight(column: str, value: Any, cells: Cells, prompt: Turns, responses: list[Turns]) -> None:
    found = parse_literal(value)
    if not all(map(as_yes_or_no, found if isinstance(found, list) else [found])):
        remedy = (
            'Leave rows out with data.where, give a turn "weight": 0 in its message, weigh whole sets with data.mix'
        )
        raise _refusal(column, f"a weight of {reprlib.repr(value)} cannot be applied from a column.", remedy)


def _sense(column: str, value: Any, cells: Cells, prompt: Turns, responses: list[Turns]) -> None:
    if as_yes_or_no(value) is (column_key(column) != "higher_is_better"):
        remedy = "Say what is better with data.columns: ranks, costs, rank and cost are better when lower. Then"
        old_way = setting(f"columns.{column_key(column)}", "null")
        problem = f"this may reverse the row's preference. {remedy}, or to read the rows as they stand, set {old_way}."
        raise ColumnsProblem(column, problem)


def _label_of_pair(column: str, value: Any, cells: Cells, prompt: Turns, responses: list[Turns]) -> None:
    if label_key(value) in NOT_CHOSEN:
        remedy = f"Map the two to response_a and response_b, with {setting('columns.winner', column)} and data.values"
        raise _refusal(column, f"the label is {reprlib.repr(value)}, yet `chosen` would be read as preferred.", remedy)
