"""Guesses what kind of training a file is for, when `check` is not told."""

from contextlib import suppress
from itertools import islice

from core.kinds import CM, GRPO, RM, SFT, Kind
from core.layouts.binding import RATED, SAFETY_LABELS, Binding
from core.layouts.cells import Cells
from core.layouts.suggestions import Suggestions
from core.reading.messages import is_answer
from core.reading.preferences import judge
from core.reading.reader import ROWS_TO_CHECK, SampleReader
from core.recipe.schema import Recipe
from core.rows.problems import RowProblem, UnusableFile
from core.tables.files import DataFile
from harness.data.hints import Obstacle, Trials

ROWS_TO_COMPARE = 5000


def likeliest_kind(recipe: Recipe, file: DataFile) -> tuple[Kind, str]:
    """Returns the first of rm, cm, sft and grpo that fits the columns. If none does: the first that a mapping
    would fit, and a hint for its error."""
    compared = RM, CM
    for kind in compared:
        reader = SampleReader(kind, recipe)
        binding = _first_binding(reader, file)
        if binding and (binding.has_several_responses or _has_labels_to_learn(reader, file)):
            return kind, ""
    # Pairs with a misnamed label would pass as examples, and examples with a misnamed response as prompts.
    examples = _first_binding(SampleReader(SFT, recipe), file)
    has_examples = examples is not None and not examples.has_several_responses
    if has_examples and _has_answers(SampleReader(SFT, recipe), file):
        return SFT, ""
    prompts, suggestions = _readable(SampleReader(GRPO, recipe), file), _suggestions(recipe, file)
    if prompts and not prompts.has_several_responses and not suggestions.has_responses:
        return GRPO, ""
    hint = "To check only the prompts, as generate, GRPO and PPO read them, add --kind grpo." if prompts else ""
    kinds: tuple[Kind, ...] = (*compared, SFT) if suggestions.has_responses else (GRPO,)
    if _is_mapped_for_examples(recipe):
        return SFT, hint
    if found := next((kind for kind in kinds if _has_a_hint(SampleReader(kind, recipe), file)), None):
        return found, "" if found in compared else hint
    return SFT if has_examples else RM, hint


def _suggestions(recipe: Recipe, file: DataFile) -> Suggestions:
    reader = SampleReader(SFT, recipe)
    records = [record for _, record in islice(reader.records(file), ROWS_TO_CHECK) if isinstance(record, dict)]
    return Suggestions(records, SFT, reader.mapping)


def _has_a_hint(reader: SampleReader, file: DataFile) -> bool:
    try:
        reader.check_columns(file)
    except UnusableFile as error:
        trials = Trials(reader, [file], Obstacle.of(error))
        return bool(trials.unsupported() or trials.hints())
    return False


def _is_mapped_for_examples(recipe: Recipe) -> bool:
    mapped = {name for name, theirs in recipe.data.columns.items() if theirs}
    return bool(mapped & {"response", "messages", "text"}) and mapped.isdisjoint((*RATED, *SAFETY_LABELS))


def _first_binding(reader: SampleReader, file: DataFile) -> Binding | None:
    for _, record in islice(reader.records(file), ROWS_TO_CHECK):
        with suppress(RowProblem):
            return reader.builder_of(record).binding
    return None


def _has_answers(reader: SampleReader, file: DataFile) -> bool:
    """Whether a first row is an example, even one that is refused. Otherwise the rows may be only prompts."""
    for _, record in islice(reader.records(file), ROWS_TO_CHECK):
        with suppress(RowProblem):
            builder = reader.builder_of(record)
            assert isinstance(record, dict)
            cells = Cells(record, builder.binding.fields)
            if not (cells.is_given("messages") and is_answer(cells.items("messages")[-1])):
                builder.read_conversation(file, record)
            return True
    return False


def _readable(reader: SampleReader, file: DataFile) -> Binding | None:
    with suppress(UnusableFile):
        return reader.check_columns(file)
    return None


def _has_labels_to_learn(reader: SampleReader, file: DataFile) -> bool:
    """With one response a row: whether some are unsafe, or some prompt has two ratings. Otherwise they are examples."""
    if any(map(reader.settings.columns.get, SAFETY_LABELS)):
        return reader.purpose.higher_is_worse
    if any(map(reader.settings.columns.get, RATED)):
        return True
    merits: dict[int, float] = {}
    for _, record in islice(reader.records(file), ROWS_TO_COMPARE):
        with suppress(RowProblem):
            builder = reader.builder_of(record)
            assert isinstance(record, dict)
            cells, exchange, _, images = builder.read_conversation(file, record)
            judgment = judge(builder.labelled, cells, len(exchange.responses))
            if any(judgment.labels.unsafe or ()):
                return True
            merit, prompt = judgment.merit, hash((exchange.prompt, repr(images)))
            if reader.purpose.trains_reward and merit is not None and merits.setdefault(prompt, merit) != merit:
                return True
    return False
