"""Chooses the layout for a record's columns.

Reference: layouts > Detection

Case is ignored in column names, and spaces or dashes count as underscores.

- A mapping beats detection. `data.columns.response=best_response` reads that column even if the file also has pairs.
  `data.layout=NAME` turns detection off.
- plain, BeaverTails-V, PKU-SafeRLHF, align-anything, the two lists and the SFT layouts win a tie with any other, since
  their column names leave little doubt. In any other tie, or where two columns could be the label, the run stops and
  asks.
- If a label could count from 0 or from 1, the run stops and offers both tables. This is so for any number in A and B,
  and for a column of 1 and 2 or AlpacaFarm that holds no number but 0 and 1.
- Labels for each step of a solution, as in TRL's `completions` with `labels`, are not supported, and the error says so.

In a table, RM-Bench's lists look like responses that are the text of a list. If every row is like that, the run stops
until you set `data.layout` to `RM-Bench` or to `plain`. If only some are, they are read as text, with a warning.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from core.kinds import GENERATING, Purpose
from core.layouts.binding import RATED, SAFETY_LABELS, Binding, Columns, bind
from core.layouts.catalog import (
    BASE,
    COMMON_FIELDS,
    FINISH_REASONS,
    PRIMARY,
    alternatives,
    built_in_layouts,
    names_read_by,
    reserved_names,
    responses_of,
    serves,
)
from core.layouts.mapping import UserMapping, setting
from core.layouts.sources import Names, Source, compile_expression, find_source, inputs_of
from core.recipe.data_sections import Layout
from core.recipe.schema import LossSection
from core.rows.problems import ColumnsProblem, Hint, NoLayout
from core.tables.text import Record

MAX_REMEMBERED = 4096


@dataclass
class Detector:
    """Finds each record's binding. Records with the same columns share one."""

    purpose: Purpose
    mapping: UserMapping
    loss: LossSection
    _known: dict[tuple[str, ...], "_Choice"] = field(default_factory=dict)

    def binding_of(self, record: Record) -> Binding:
        if (choice := self._known.get(present := tuple(record))) is None:
            if len(self._known) == MAX_REMEMBERED:  # each row may have keys of its own
                self._known.clear()
            columns = Columns(present, self.mapping.names(present), self.purpose, self.mapping, self.loss)
            choice = self._known[present] = _Choice(columns)
        return choice.binding_of(record)


class _Choice:
    """The bindings of one set of columns. There are several only if a layout also looks at the row's contents."""

    def __init__(self, columns: Columns) -> None:
        self._columns, self._fitting = columns, _fitting(columns)
        self._chosen: dict[tuple[str, ...], Binding | ColumnsProblem] = {}
        self._conditions = [(each.name, _Condition(each.when, columns.names)) for each in self._fitting if each.when]

    def binding_of(self, record: Record) -> Binding:
        if (
            met := tuple([name for name, condition in self._conditions if condition.holds(record)])
        ) not in self._chosen:
            fitting = [each for each in self._fitting if not each.when or each.name in met]
            try:
                self._chosen[met] = _choose(self._columns, fitting)
            except ColumnsProblem as problem:
                self._chosen[met] = problem
        if isinstance(chosen := self._chosen[met], ColumnsProblem):
            raise chosen.with_traceback(None)
        return chosen


class _Condition:
    """A layout's `when`, which looks inside lists and objects. JSON in a text cell is left as it is: a response may be
    the text of a list."""

    def __init__(self, text: str, names: Names) -> None:
        self._expression = compile_expression(text)
        self._inputs = inputs_of(self._expression, names)

    def holds(self, record: Record) -> bool:
        cells = {}
        for name, source in self._inputs.items():
            cells[name] = source.read(record)
            if not isinstance(cells[name], list | dict):
                return False
        return bool(self._expression.value(cells, parses_text=False))


def _fitting(columns: Columns) -> list[Layout]:
    """Returns the built-in layouts whose own columns are there, for any purpose."""
    names = columns.names
    return [
        layout
        for layout in built_in_layouts().values()
        if names.keys() >= set(layout.needs)
        and names.keys().isdisjoint(layout.unless)
        and all(any(find_source(text, names) for text in alternatives(layout, each)) for each in responses_of(layout))
    ]


def _choose(columns: Columns, fitting: list[Layout]) -> Binding:
    if _is_generated(columns, fitting):
        return _of_generated(columns, fitting)
    if layout := columns.mapping.layout:
        binding = bind(layout, columns)
        if not binding.responses and not columns.purpose.reads_prompts:
            raise NoLayout(f"the layout {layout.name} has no responses. Give it some, or unset data.layout.")
        if absent := [each for each in binding.responses if each not in binding.fields]:
            if not columns.purpose.reads_prompts:
                raise binding.missing_column(absent[0], f"The layout {layout.name} needs it.")
            binding = replace(binding, responses=())
    else:
        bound = [bind(each, columns) for each in fitting if serves(each, columns.purpose)]
        bound = [each for each in bound if all(map(each.has, each.responses))]
        binding = (
            _for_prompts(columns, bound) if columns.purpose.reads_prompts else _for_responses(columns, bound, fitting)
        )
    if binding.missing in ("winner", "safer") and "scores" in columns.names:
        binding = _by_scores(binding)
    binding.check()
    for name in binding.unheeded():
        if name not in reserved_names():
            advice = "Map the responses too, or set data.layout."
            raise ColumnsProblem(
                None,
                f"data.columns.{name} is set, and {binding.layout.name} rows have no {name}. {advice}",
                fault="unused_mapping",
            )
    return binding


def _by_scores(pair: Binding) -> Binding:
    """Reads a pair that has no label, but has been through `score`, as a list."""
    sides = [pair.fields[name] for name in pair.responses]
    read = tuple(column for each in sides for column in each.columns)
    responses = Source(
        lambda record: [each.read(record) for each in sides], read, is_column=False, shown=", ".join(read)
    )
    listed = bind(built_in_layouts()["list"], pair.columns)
    common = {name: each for name, each in pair.fields.items() if name in COMMON_FIELDS}
    labels = {name: each for name, each in listed.fields.items() if name not in COMMON_FIELDS}
    return replace(listed, fields=common | labels | {"responses": responses})


def _for_responses(columns: Columns, bound: list[Binding], fitting: list[Layout]) -> Binding:
    mapped = {name for name, each in columns.mapping.columns.items() if each}
    mapped -= {"conversations"}  # which may be the prompt
    bound = [each for each in bound if each.responses]
    if columns.purpose.reads_rankings:  # one response a row will do only with labels
        bound = [each for each in bound if each.has_several_responses or each.has(*RATED, *SAFETY_LABELS)]
    if is_mapped := any(mapped & _response_names(each) for each in bound):
        most = max(len(mapped & _response_names(each)) for each in bound)
        bound = [each for each in bound if len(mapped & _response_names(each)) == most]
    primary = _primary_choice(columns, [each for each in bound if each.layout.name in PRIMARY], is_mapped)
    others = [each for each in bound if each.layout.name not in PRIMARY]
    complete = _unbeaten([*primary, *(each for each in others if not each.missing)])
    primary = [each for each in complete if each in primary]
    if len(primary) > 1:
        raise _several_layouts(columns, primary)
    complete = [each for each in complete if not each.missing]
    if len(complete) > 1:
        complete = [each for each in complete if each in primary] or _likeliest(complete, mapped)
    if len(complete) > 1:
        raise _several_layouts(columns, complete)
    if not (found := [*complete, *primary, *others]):
        raise NoLayout(f"{_lack(columns, fitting)}. {columns.described}")
    return found[0]


def _several_layouts(columns: Columns, bound: list[Binding]) -> NoLayout:
    hints = [
        Hint(
            f"To compare {' and '.join(each.fields[name].shown for name in each.responses)}"
            if each.has_several_responses
            else f"To read {each.fields[each.responses[0]].shown} as {each.layout.name}",
            setting("layout", each.layout.name),
        )
        for each in bound
    ]
    return NoLayout(f"the columns fit more than one layout. {columns.described}", hints)


def _lack(columns: Columns, fitting: list[Layout]) -> str:
    """Says what columns that fit no layout are short of."""
    for there, absent in (("chosen", "rejected"), ("rejected", "chosen")):
        if there in columns.names and absent not in columns.names:
            return f"there is no column {absent} to go with {columns.names[there].shown}"
    if columns.purpose.reads_rankings and any(map(responses_of, fitting)):
        return f"a row has one response, and {columns.purpose} needs a second one, or a label that it knows"
    return "no layout finds the responses in these columns"


def _response_names(binding: Binding) -> set[str]:
    return {*binding.responses, *names_read_by(binding.layout, binding.responses)}


def _likeliest(bound: list[Binding], mapped: set[str]) -> list[Binding]:
    """Prefers the layouts that are made of the names which the user chose, and then those with several responses."""
    merits = [(len(mapped & names_read_by(each.layout, each.responses)), each.has_several_responses) for each in bound]
    return [each for each, merit in zip(bound, merits, strict=True) if merit == max(merits)]


def _unbeaten(bound: Sequence[Binding]) -> list[Binding]:
    beaten = {name for each in bound for name in each.layout.beats}
    return [each for each in bound if each.layout.name not in beaten]


def _primary_choice(columns: Columns, bound: list[Binding], is_mapped: bool) -> list[Binding]:
    """Preferences come before single responses. More than one result means that the user must choose."""
    preferences = [each for each in bound if each.has_several_responses]
    singles = [each for each in bound if not each.has_several_responses]
    if is_mapped:
        return preferences or singles[:1]
    if columns.purpose.scores_responses:
        preferences += [
            each for each in singles if each.shape == "single" and each.fields["response"].name == "response"
        ]
    # Next to a prompt column, `text` could be the response or the full conversation, so it is not used.
    singles = [each for each in singles if each.shape != "text" or not _prompt_names(columns)]
    has_half_a_pair = "chosen" in columns.names or "rejected" in columns.names
    return preferences or singles[: not has_half_a_pair]


def _prompt_names(columns: Columns) -> list[str]:
    return [name for name in alternatives(built_in_layouts()[BASE], "prompt") if name in columns.names]


def _for_prompts(columns: Columns, bound: list[Binding]) -> Binding:
    """Any layout will do, since only the prompt is read. `messages` comes before an unnamed prompt column."""
    given, names = columns.mapping.columns, [name for name in _prompt_names(columns) if name != "conversations"]
    outranked: tuple[str, ...] = ("prompt",)
    if any(name in given or "prompt" not in given for name in names):
        outranked = ("conversation", "text") if given.keys() & names else ("text",)
    primary = [each for each in bound if each.layout.name in PRIMARY and each.shape not in outranked]
    if not (found := _unbeaten([*primary[:1], *(each for each in bound if each.layout.name not in PRIMARY)])):
        raise NoLayout(f"no layout finds the prompts in these columns. {columns.described}")
    return found[0]


def _is_generated(columns: Columns, fitting: list[Layout]) -> bool:
    """Whether `generate` wrote the row, and kept columns of another layout in it. Otherwise it is a plain list."""
    names, given, layout = columns.names, columns.mapping.columns, columns.mapping.layout
    if not {"responses", FINISH_REASONS} <= names.keys() or "responses" in given or given.get("prompt", "") is None:
        return False
    if not columns.purpose.scores_responses:  # it is trained on once it is scored, unless the user points elsewhere
        is_scored = not names.keys().isdisjoint(("scores", "ratings", "ranks", "costs", "reason"))
        is_mapped = any(given.get(name) for each in fitting for name in names_read_by(each, responses_of(each)))
        if columns.purpose.reads_prompts or not is_scored or is_mapped or layout:
            return False
    others = [each for each in fitting if responses_of(each) and each.name != "list"]
    return bool(others or "input_responses" in names or (layout and layout.name != "list"))


def _of_generated(columns: Columns, fitting: list[Layout]) -> Binding:
    # `generate` keeps a row's earlier responses, which may be all that holds its prompt, as input_responses.
    names = {name: each for name, each in columns.names.items() if name != "responses"}
    names |= {"responses": names["input_responses"]} if "input_responses" in names else {}
    before = replace(columns, names=names, purpose=GENERATING)
    conditional = {each.name for each in fitting}
    prompt = _choose(before, [each for each in _fitting(before) if not each.when or each.name in conditional])
    answers = bind(built_in_layouts()["list"], columns)
    answers.check()
    own = {name: each for name, each in answers.fields.items() if name not in built_in_layouts()[BASE].columns}
    return replace(prompt, columns=columns, generated=replace(answers, fields=own))
