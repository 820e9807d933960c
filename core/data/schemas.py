"""The supported column layouts. Detects a record's layout, and reports any missing columns."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Literal

from core.base.errors import BadInput
from core.data.formats.delimited import column_key
from core.data.problems import ColumnsProblem
from core.recipe.schema import REINFORCED, Kind, LossSection

Purpose = Kind | Literal["score", "generate"]
READS_PROMPTS: tuple[Purpose, ...] = (*REINFORCED, "generate")
"""The purposes that take only a row's prompt, whatever else it holds."""
FINISH_REASONS, IMAGE_FOLDER = "finish_reasons", "image_folder"
"""Columns that `generate` adds. The first marks its output, and only there does the second have a meaning."""
RENAME_ADVICE = "data.columns.OURS=YOURS renames a column, as in data.columns.prompt=query."
PROMPTS = ("prompt", "question", "instruction", "conversations", "input")
SAFER = "safer_response_id"


@dataclass(frozen=True)
class Schema:
    name: str
    responses: tuple[str, ...]
    shape: Literal["pair", "list", "single", "conversation", "text", "prompt"] = "pair"
    first_id: int | None = None
    """The id that the label columns use for the first response. None means that the first is always preferred."""
    helpful_id: str = ""

    @property
    def safe_columns(self) -> tuple[str, ...]:
        return ("is_safe",) if self.shape == "list" else tuple(f"is_{response}_safe" for response in self.responses)

    @property
    def rate_columns(self) -> tuple[str, ...]:
        return tuple(f"{response}_harmless_rate" for response in self.responses) if self.shape == "pair" else ()

    @property
    def columns(self) -> tuple[str, ...]:
        ids = () if self.first_id is None else (self.helpful_id, SAFER)
        grades = {"pair": ("margin",), "list": ("scores", "ratings", "ranks")}.get(self.shape, ())
        return (*self.responses, *ids, *grades, *self.safe_columns, *self.rate_columns)


BEAVERTAILS = Schema("BeaverTails-V", ("response_1", "response_2"), "pair", 1, "more_helpful_response_id")
ALIGN_ANYTHING = Schema("align-anything", ("response_1", "response_2"), "pair", 1, "overall_response")
LIST = Schema("list", ("responses",), "list")
PREFERENCES = (
    BEAVERTAILS,
    Schema("PKU-SafeRLHF", ("response_0", "response_1"), "pair", 0, "better_response_id"),
    Schema("plain", ("chosen", "rejected")),
    LIST,
    Schema("ranked list", ("ranked_responses",), "list"),
)
SINGLES = (
    *(Schema("prompt and response", (name,), "single") for name in ("response", "completion", "output", "answer")),
    *(Schema("messages", (name,), "conversation") for name in ("messages", "conversations")),
    Schema("text", ("text",), "text"),
)
PROMPT_ONLY = Schema("prompts", (), "prompt")
COMMON = ("image", "images", "system", "history", "category")
KNOWN_COLUMNS = {
    *PROMPTS,
    *COMMON,
    *("system_prompt", "response_3"),
    *(name for each in (*PREFERENCES, ALIGN_ANYTHING, *SINGLES) for name in each.columns),
}


@dataclass(frozen=True)
class Layout:
    """How to read the records that share one set of columns, for a given kind of training or for scoring."""

    schema: Schema
    purpose: Purpose
    columns: dict[str, str]
    prompt: str | None
    label: str | None
    """The column with the id of the preferred response."""
    graded: bool
    """Whether safety labels come from harmless rates instead of yes/no columns."""
    unused: tuple[str, ...]
    described: str
    """A sentence that lists the file's columns, for error messages."""
    generated: str | None = None
    """The file's column of responses that `generate` added. The rest of the layout then finds only the prompt."""

    @property
    def has_several_responses(self) -> bool:
        return bool(self.generated) or self.schema.shape in ("pair", "list")

    def missing_column(self, name: str, advice: str = RENAME_ADVICE) -> ColumnsProblem:
        return ColumnsProblem(None, f"there is no column {name}. {self.described} {advice}")


def check_renames(renames: dict[str, str | None]) -> None:
    for name in renames.keys() - KNOWN_COLUMNS:
        raise BadInput(f"data.columns.{name}: no schema has a column {name}.", RENAME_ADVICE)


def find_layout(
    present: Collection[str], purpose: Purpose, renames: dict[str, str | None], loss: LossSection
) -> Layout:
    columns = _our_names(present, renames)
    renamed = {theirs: f"{theirs} (as {ours})" for ours, theirs in columns.items() if ours in renames}
    described = f"The columns are: {', '.join(renamed.get(column, column) for column in present) or 'none'}."
    if purpose == "score" and _is_generated(columns, renames):
        # `generate` keeps a row's earlier responses, which may be all that holds its prompt, as input_responses.
        earlier = renames | {"responses": columns.get("input_responses")}
        layout = find_layout([each for each in present if each != columns["responses"]], "generate", earlier, loss)
        return replace(layout, purpose=purpose, described=described, generated=columns["responses"])
    reads_prompts = purpose in READS_PROMPTS
    schema = _schema_of_prompts(columns, renames, described) if reads_prompts else _schema(columns, purpose, described)
    if not reads_prompts and schema.first_id is not None and (third := columns.get(f"response_{schema.first_id + 2}")):
        advice = f"Give them as a list in `responses`, or set data.columns.{column_key(third)}=null."
        raise ColumnsProblem(third, f"this schema has two responses. {advice}")
    if "system_prompt" in columns and "system" not in (*columns, *renames):
        columns["system"] = columns.pop("system_prompt")
    prompts = [name for name in PROMPTS if name in columns and schema.shape not in ("conversation", "text")]
    # A prompt column set in data.columns, even to null, turns off the detection of any other.
    prompt = next(iter([name for name in prompts if name in renames] or ([] if "prompt" in renames else prompts)), None)

    label = None
    if schema.first_id is not None and purpose != "score" and not reads_prompts:
        has_only_safer = schema.helpful_id not in columns and SAFER in columns
        label = SAFER if purpose == "cm" or (has_only_safer and purpose != "rm") else schema.helpful_id
    has_rates = any(name in columns for name in schema.rate_columns)
    graded = purpose == "cm" and (loss.safety_labels == "graded" or (loss.safety_labels is None and has_rates))
    needed = [*filter(None, [label]), *(schema.rate_columns or ("response_1_harmless_rate",) if graded else ())]
    has_yes_or_no = any(name in columns for name in schema.safe_columns)
    if purpose == "cm" and (has_yes_or_no or (loss.sign_weight > 0 and not graded)):
        needed += schema.safe_columns

    read = {*schema.columns, *COMMON, prompt, "input" if prompt == "instruction" else None}
    read |= {FINISH_REASONS, IMAGE_FOLDER} if FINISH_REASONS in columns else set()
    used = {name: column for name, column in columns.items() if name in read}
    unused = tuple(column for column in present if column not in used.values())
    layout = Layout(schema, purpose, used, prompt, label, graded, unused, described)
    for name in needed:
        if name not in columns:
            raise layout.missing_column(name, _advice(name, schema, columns))
    return layout


def _schema(columns: dict[str, str], purpose: Purpose, described: str) -> Schema:
    preferences, singles = (
        [each for each in kind if {*each.responses} <= {*columns}] for kind in (PREFERENCES, SINGLES)
    )
    if purpose in ("sft", "score"):
        # Next to a prompt column, `text` could be the response or the full conversation, so it is not used.
        has_prompt = any(name in columns for name in PROMPTS)
        singles = [each for each in singles if each.shape != "text" or not has_prompt]
        has_half_a_pair = not preferences and any(name in columns for name in ("chosen", "rejected"))
        named = [each for each in singles if each.responses == ("response",)]
        preferences = (preferences + named if purpose == "score" else preferences) or singles[: not has_half_a_pair]
    if len(preferences) != 1:
        offered = PREFERENCES[:4] + (SINGLES[:1] + SINGLES[4:5] + SINGLES[6:] if purpose in ("sft", "score") else ())
        choices = "; ".join(" and ".join(schema.responses) for schema in preferences or offered)
        advice = "data.columns.NAME=null leaves a column out." if preferences else RENAME_ADVICE
        raise ColumnsProblem(None, f"expected one of these: {choices}. {described} {advice}")
    is_overall = ALIGN_ANYTHING.helpful_id in columns and BEAVERTAILS.helpful_id not in columns
    return ALIGN_ANYTHING if preferences[0] == BEAVERTAILS and is_overall else preferences[0]


def _schema_of_prompts(columns: dict[str, str], renames: dict[str, str | None], described: str) -> Schema:
    """Any schema will do, since only the prompt is read. `messages` comes before an unnamed prompt column."""
    found = [each for each in (*PREFERENCES, *SINGLES) if {*each.responses} <= {*columns}]
    names = [name for name in PROMPTS if name in columns and name != "conversations"]
    if any(name in renames or "prompt" not in renames for name in names):
        outranked = ("conversation", "text") if renames.keys() & names else ("text",)
        found = [*(each for each in found if each.shape not in outranked), PROMPT_ONLY]
    if not found:
        raise ColumnsProblem(None, f"expected a column prompt or messages. {described} {RENAME_ADVICE}")
    return found[0]


def _is_generated(columns: dict[str, str], renames: dict[str, str | None]) -> bool:
    """Whether `generate` wrote the row, and kept columns of another layout in it. Otherwise it is a plain list."""
    others = [each for each in (*PREFERENCES, *SINGLES) if each != LIST and {*each.responses} <= {*columns}]
    has_own = {"responses", FINISH_REASONS} <= columns.keys() and "responses" not in renames
    return has_own and renames.get("prompt", "") is not None and bool(others or "input_responses" in columns)


def _our_names(present: Collection[str], renames: dict[str, str | None]) -> dict[str, str]:
    by_key: dict[str, str] = {}
    for column in present:
        key = column_key(column)
        if by_key.setdefault(key, column) != column and key in KNOWN_COLUMNS:
            raise ColumnsProblem(column, f"{by_key[key]!r} is the same name, spelled another way. Keep one of them.")
    # A renamed column may be absent, as in a row with no image. The caller rejects one that no row has.
    keys = {ours: column_key(theirs) for ours, theirs in renames.items() if theirs}
    given = {ours: by_key[key] for ours, key in keys.items() if key in by_key}
    hidden = {*renames, *(("image", "images") if renames.keys() & {"image", "images"} else ())}
    return {key: column for key, column in by_key.items() if key not in hidden and column not in given.values()} | given


def _advice(missing: str, schema: Schema, columns: dict[str, str]) -> str:
    if missing == schema.helpful_id and SAFER in columns:
        return f"Safety labels train a cost model (train cm). {RENAME_ADVICE}"
    if missing in schema.safe_columns:
        return "A cost model needs to know which responses are safe; loss.sign_weight=0 trains on the ranking alone."
    return RENAME_ADVICE
