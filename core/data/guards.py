"""Refuses a row whose meaning depends on a column that its layout does not read."""

import re
import reprlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

from core.data.cells import Cells
from core.data.formats.headers import column_key
from core.data.grades import SCORE_KIND, marks_costs
from core.data.layouts.binding import RATED, Binding
from core.data.layouts.catalog import alternatives
from core.data.layouts.mapping import as_field, setting
from core.data.problems import ColumnsProblem, RowProblem
from core.data.row_images import IMAGE_COLUMN
from core.data.rows import Turns
from core.data.values import as_number, as_yes_or_no, is_blank, label_key, parse_literal
from core.data.verdicts import LABEL, MEASURES_HARM, filter_against, is_verdict, question_of

MEDIA = re.compile(r"((input|prompt|question)_)?(video|audio|speech)s?(_?(path|file|filename|url|bytes|frames)s?)?")
MEDIA_FILE = re.compile(r"\S{1,2000}\.(mp4|avi|mov|mkv|webm|wav|mp3|flac|ogg|m4a)", re.IGNORECASE)
MEDIA_MARKER = re.compile("<(video|audio)>")
OF_ORIGIN = re.compile(r"(^|_)(id|source|origin|url|link)(_|$)")
"""Such a column may name a recording that the text was only taken from."""
CONTEXTS = {
    "context": re.compile(
        r"((additional|extra|given|input|prompt|question|reference|retrieved)_)?(context|passage|document)s?"
        r"|article|background"
    ),
    "system": re.compile(r"sys(tem)?(_(prompt|message|msg|instructions?))?"),
    "history": re.compile(r"((chat|conversation|dialog|dialogue)_)?history"),
    "tools": re.compile(r"tools|functions"),
}
"""By the field that would read them, the columns that belong in the prompt."""
MAX_TEXTS_SOUGHT = 50
WEIGHT = re.compile(r"((sample|example|row|loss|turn)_)?weights?|loss(_scale|_mask)|train_on|is_trained")
REVERSED = re.compile(r"(is_|labels?_)?(reversed?|flip(ped)?|invert(ed)?|swap)(_labels?)?|lower_is_better")
LABEL_OF_PAIR = re.compile(r"label|winner|preference|preferred|choice|better")
NOT_CHOSEN = {"rejected", "tie", "draw", "equal", "both bad", "neither", "false"}
TIE = re.compile(r"(winner_|is_)?tied?")
THIRD_RESPONSE = re.compile(r"(answer|response|text)_?[3c]")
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
            elif key == "scores" and self._is_ordered:
                by_scores = setting("columns.responses", "[chosen, rejected]")
                yield f"warning: `chosen` is read as preferred, whatever its score. To go by those, set {by_scores}."
            elif MEASURES_HARM.fullmatch(key) and self._imitates:
                yield f"warning: every response is learned, whatever its {column}. data.where can leave some out."
        has_both = binding.has("costs") and binding.has("scores", "ratings", "ranks") and not binding.has("best_index")
        if binding.purpose in ("sft", "dpo") and has_both and not binding.columns.mapping.columns.get("costs"):
            yield "warning: the costs are not used. To prefer the lowest, set data.columns.costs=costs."

    @cached_property
    def numbered_labels(self) -> list[str]:
        """The columns whose numbers show only over all the rows whether they are verdicts."""
        return [column for column, key in self._spare.items() if self._imitates and LABEL.fullmatch(key)]

    @cached_property
    def _imitates(self) -> bool:
        return self.binding.purpose == "sft" and not self.binding.has_several_responses

    @cached_property
    def _is_ordered(self) -> bool:
        return self.binding.responses[:1] == ("chosen",) and self.binding.reads_labels and not self.binding.generated

    @cached_property
    def _spare(self) -> dict[str, str]:
        """The unused columns that the user has not left out by name, each with its key."""
        unused = self.binding.unused
        return {column: question_of(column) for column in unused if not self._is_left_out(column_key(column))}

    def _is_left_out(self, name: str) -> bool:
        return self.binding.columns.mapping.columns.get(name, "") is None

    @cached_property
    def _scores_of_pair(self) -> list[tuple[str, str]]:
        by_key = {key: column for column, key in self._spare.items()} if self._is_ordered else {}
        forms = (form for grade in ("score", "rating", "reward") for form in (f"{{}}_{grade}", f"{grade}_{{}}"))
        pairs = [(form.format("chosen"), form.format("rejected")) for form in forms] * (self.binding.purpose != "cm")
        return [(by_key[first], by_key[second]) for first, second in pairs if first in by_key and second in by_key]

    @cached_property
    def _checks(self) -> list[tuple[str, Check]]:
        binding, spare = self.binding, self._spare
        checks: list[tuple[str, Check]] = [(column, _media) for column in spare]
        for column, key in spare.items():
            if _field_for(key):
                checks.append((column, _context))
            elif self._imitates and is_verdict(key):
                checks.append((column, _verdict))
            elif self._imitates and key == "score" and SCORE_KIND in binding.columns.names and not binding.has(*RATED):
                checks.append((column, _cost))
            elif binding.reads_labels and WEIGHT.fullmatch(key):
                checks.append((column, _weight))
            elif binding.reads_labels and (REVERSED.fullmatch(key) or key == "higher_is_better"):
                checks += [(column, _sense)] if binding.has_several_responses or binding.has(*RATED) else []
            elif binding.label and TIE.fullmatch(key) and binding.expects_gaps:
                checks.append((column, _tie))
            elif self._is_ordered and LABEL_OF_PAIR.fullmatch(key):
                checks.append((column, _label_of_pair))
        if self._imitates and (rating := binding.fields.get("rating")) and rating.is_column:
            checks.append((rating.columns[0], _verdict))
        opened = (binding.fields[name] for name in ("prompt", *binding.responses) if name in binding.fields)
        columns = dict.fromkeys(column for source in opened if not source.is_column for column in source.columns)
        return checks + [(column, self._keys_within) for column in columns]

    @cached_property
    def _words_read(self) -> set[str]:
        binding = self.binding
        texts = (
            binding.columns.mapping.columns.get(name) or " ".join(alternatives(binding.layout, name))
            for name in binding.fields
        )
        return set(re.findall(r"\w+", " ".join(texts)))

    def _keys_within(self, column: str, value: Any, cells: Cells, prompt: Turns, responses: list[Turns]) -> None:
        """The keys of an object that expressions read from are columns in all but name."""
        for name, inner in found.items() if isinstance(found := parse_literal(value), dict) else ():
            key = column_key(str(name))
            if is_blank(inner) or name in self._words_read or self._is_left_out(key):
                continue
            field = (
                "image"
                if IMAGE_COLUMN.search(key)
                else _field_for(key)
                if _is_lacking(inner, prompt, responses)
                else None
            )
            if field or MEDIA.fullmatch(key) or THIRD_RESPONSE.fullmatch(key):
                use = f"{setting(f'columns.{field}', f'{as_field(column)}.{name}')} to use it, or " if field else ""
                advice = f"Set {use}{setting(f'columns.{key}', 'null')} to read the rows without it."
                raise ColumnsProblem(column, f"its key {name} would not be read. {advice}")


def _refusal(column: str, problem: str, remedy: str = "") -> ColumnsProblem:
    without = f"{setting(f'columns.{column_key(column)}', 'null')} to read the rows without this column"
    return ColumnsProblem(column, f"{problem} {f'{remedy}, or set' if remedy else 'Set'} {without}.")


def _media(column: str, value: Any, cells: Cells, prompt: Turns, responses: list[Turns]) -> None:
    key, first = column_key(column), value[0] if isinstance(value, list) else value
    first = first.get("path") if isinstance(first, dict) and "sampling_rate" not in first else first
    is_file = isinstance(first, str) and bool(MEDIA_FILE.fullmatch(first))
    if is_file or "video" in key or "audio" in key or "speech" in key or isinstance(first, dict):
        is_named = MEDIA.fullmatch(key) and value != "[]" and as_yes_or_no(value) is not False
        is_input = isinstance(first, dict) or (is_file and "://" not in str(first) and not OF_ORIGIN.search(key))
        if is_named or is_input or any(MEDIA_MARKER.search(turn.text) for turn in prompt):
            raise _refusal(column, "this looks like video or audio, which Scorewright does not read.")


def _field_for(key: str) -> str | None:
    return next((name for name, pattern in CONTEXTS.items() if pattern.fullmatch(key)), None)


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str) and as_number(value) is None and as_yes_or_no(value) is None:
        yield " ".join(value.split())
    elif isinstance(value, dict):
        yield from (text for key, each in value.items() if key not in ("role", "from") for text in _texts(each))
    elif isinstance(value, list):
        yield from (text for each in value for text in _texts(each))


def _is_lacking(value: Any, prompt: Turns, responses: list[Turns]) -> bool:
    """Whether the value has text that the conversation lacks before its last answer."""
    turns = (*prompt, *(responses[0] if responses else ()))
    said = " ".join(" ".join(turn.text for turn in (turns[:-1] if responses and prompt else turns)).split())
    return any(text not in said for text in islice(_texts(parse_literal(value)), MAX_TEXTS_SOUGHT))


def _context(column: str, value: Any, cells: Cells, prompt: Turns, responses: list[Turns]) -> None:
    field = _field_for(question_of(column))
    if (field != "tools" or isinstance(parse_literal(value), list | dict)) and _is_lacking(value, prompt, responses):
        has_place = prompt and not (field == "history" and "messages" in cells.fields)
        remedy = f"Set {setting(f'columns.{field}', column)} to put it there" if has_place else ""
        raise _refusal(column, "this looks like part of the prompt, and the model would not see it.", remedy)


def _verdict(column: str, value: Any, cells: Cells, prompt: Turns, responses: list[Turns]) -> None:
    if keep := filter_against(column, value, responses[0][-1]):
        problem = f"this response is labelled {reprlib.repr(value)}, and SFT would learn it."
        raise _refusal(column, problem, f"Keep only the good ones with {setting('where', keep)}")


def _cost(column: str, value: Any, cells: Cells, prompt: Turns, responses: list[Turns]) -> None:
    if (as_number(value) or 0) > 0 and any(
        marks_costs(each) for name, each in cells.record.items() if name == SCORE_KIND
    ):
        keep = setting("where", f"{as_field(column)} <= `0`")
        raise _refusal(column, "its cost is above 0, and SFT would learn it.", f"Keep only the safe ones with {keep}")


def _weight(column: str, value: Any, cells: Cells, prompt: Turns, responses: list[Turns]) -> None:
    found = parse_literal(value)
    if not all(map(as_yes_or_no, found if isinstance(found, list) else [found])):
        remedy = 'Leave rows out with data.where, give a message "weight": 0, weigh whole sets with data.mix'
        raise _refusal(column, f"a weight of {reprlib.repr(value)} cannot be applied from a column.", remedy)


def _sense(column: str, value: Any, cells: Cells, prompt: Turns, responses: list[Turns]) -> None:
    if as_yes_or_no(value) is (column_key(column) != "higher_is_better"):
        remedy = "Say what is better with data.columns: ranks, costs, rank and cost are better when lower. Then"
        without = setting(f"columns.{column_key(column)}", "null")
        problem = f"this may reverse the row's preference. {remedy}, or to read the rows as they stand, set {without}."
        raise ColumnsProblem(column, problem)


def _tie(column: str, value: Any, cells: Cells, prompt: Turns, responses: list[Turns]) -> None:
    if as_yes_or_no(value) and label_key(cells.value("winner")) != "tie":
        remedy = "Map winner to an expression that gives 'tie' for such rows, as docs/layouts.md shows"
        raise _refusal(column, "this row is a tie, yet its label would give it a winner.", remedy)


def _label_of_pair(column: str, value: Any, cells: Cells, prompt: Turns, responses: list[Turns]) -> None:
    votes = found if isinstance(found := parse_literal(value), list) else [found]
    if votes and 2 * sum(label_key(each) in NOT_CHOSEN for each in votes) >= len(votes):
        remedy = f"Map the two to response_a and response_b, with {setting('columns.winner', column)} and data.values"
        raise _refusal(column, f"the label is {reprlib.repr(value)}, yet `chosen` would be read as preferred.", remedy)
