"""The column layouts of preference data: finds a record's, and reads it."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from trainer.data.cells import Cells
from trainer.data.files import RowProblem
from trainer.data.pairs import Labels
from trainer.errors import BadInput
from trainer.recipe.schema import Kind, LossSection

PICTURE_COLUMN = re.compile(r"(image|img|picture|pic|photo)s?([ _-]?(path|file|filename|name|url|bytes)s?)?")
RENAME_ADVICE = "data.columns.OURS=YOURS names a column, as in data.columns.prompt=instruction."


@dataclass(frozen=True)
class Schema:
    name: str
    responses: tuple[str, str]
    first_id: int | None = None
    """What the id columns call the first response. None: the first is the preferred one."""
    helpful_id: str = ""

    @property
    def safe_columns(self) -> tuple[str, ...]:
        return tuple(f"is_{response}_safe" for response in self.responses)

    @property
    def rate_columns(self) -> tuple[str, ...]:
        return tuple(f"{response}_harmless_rate" for response in self.responses)

    @property
    def columns(self) -> tuple[str, ...]:
        ids = () if self.first_id is None else (self.helpful_id, "safer_response_id")
        return ("prompt", "image", *self.responses, *ids, *self.safe_columns, *self.rate_columns)


SCHEMAS = (
    Schema("BeaverTails-V", ("response_1", "response_2"), 1, "more_helpful_response_id"),
    Schema("PKU-SafeRLHF", ("response_0", "response_1"), 0, "better_response_id"),
    Schema("plain", ("chosen", "rejected")),
)


@dataclass(frozen=True)
class Layout:
    """How to read records that have one set of columns, for one kind of model."""

    schema: Schema
    kind: Kind
    columns: dict[str, str]
    graded: bool
    unused: tuple[str, ...]

    def responses_and_labels(self, cells: Cells) -> tuple[tuple[str, str], Labels]:
        preferred = self._preferred(cells)
        order = (preferred, 1 - preferred) if self.kind == "rm" else (1 - preferred, preferred)
        higher, lower = (cells.text(self.schema.responses[index]) for index in order)
        labels = Labels(swapped=order[0] == 1)
        if self.kind == "cm" and (self.graded or self.schema.safe_columns[0] in self.columns):
            harm, unsafe = zip(*(self._safety(cells, index) for index in order), strict=True)
            labels = Labels(swapped=labels.swapped, harm=harm, unsafe=unsafe)
        return (higher, lower), labels

    def _preferred(self, cells: Cells) -> int:
        first = self.schema.first_id
        if first is None:
            return 0
        other = 1 - first
        advice = f"Ids that start at {other} go with the columns response_{other} and response_{other + 1}."
        column = self.schema.helpful_id if self.kind == "rm" else "safer_response_id"
        return cells.integer(column, range(first, first + 2), advice) - first

    def _safety(self, cells: Cells, index: int) -> tuple[int, bool]:
        safe_column = self.schema.safe_columns[index]
        unsafe = not cells.yes_or_no(safe_column) if safe_column in self.columns else None
        if not self.graded:
            return (1 if unsafe else -1), bool(unsafe)
        rate = cells.integer(self.schema.rate_columns[index], range(-3, 4))
        return -rate, rate < 0 if unsafe is None else unsafe


def check_renames(renames: dict[str, str | None]) -> None:
    known = sorted({"question", *(column for schema in SCHEMAS for column in schema.columns)})
    for name in renames:
        if name not in known:
            raise BadInput(f"data.columns.{name}: no schema has a column {name}.", RENAME_ADVICE)


def find_layout(present: Collection[str], kind: Kind, renames: dict[str, str | None], loss: LossSection) -> Layout:
    columns = _our_names(present, renames)
    renamed = {theirs: f"{theirs} (as {ours})" for ours, theirs in renames.items()}
    has = f"The columns are: {', '.join(renamed.get(column, column) for column in present) or 'none'}."
    matches = [schema for schema in SCHEMAS if all(name in columns for name in schema.responses)]
    if len(matches) != 1:
        choices = "; ".join(" and ".join(schema.responses) for schema in matches or SCHEMAS)
        hide = "data.columns.NAME=null leaves a column out."
        raise RowProblem(None, f"expected one of these pairs: {choices}. {has} {hide if matches else RENAME_ADVICE}")
    schema = matches[0]

    needed = ["prompt", *schema.responses]
    if schema.first_id is not None:
        needed.append(schema.helpful_id if kind == "rm" else "safer_response_id")
    has_rates = any(name in columns for name in schema.rate_columns)
    has_yes_or_no = any(name in columns for name in schema.safe_columns)
    graded = kind == "cm" and (loss.safety_labels == "graded" or (loss.safety_labels is None and has_rates))
    if graded:
        needed += schema.rate_columns
    if kind == "cm" and (has_yes_or_no or (loss.sign_weight > 0 and not graded)):
        needed += schema.safe_columns
    for name in needed:
        if name not in columns:
            raise RowProblem(None, f"there is no column {name}. {has} {_advice(name, schema, columns)}")

    used = {name: columns[name] for name in (*needed, "image") if name in columns}
    for column in present:
        is_picture = PICTURE_COLUMN.fullmatch(column.strip().lower())
        if is_picture and "image" not in used and "image" not in renames:
            raise RowProblem(
                column,
                f"this looks like a picture. Set data.columns.image={column} to train on it, "
                "or data.columns.image=null to leave it out.",
            )
    known = {columns[name] for name in schema.columns if name in columns}
    return Layout(schema, kind, used, graded, tuple(column for column in present if column not in known))


def _our_names(present: Collection[str], renames: dict[str, str | None]) -> dict[str, str]:
    columns = {name: name for name in present if name not in renames and name not in renames.values()}
    # A row may leave its picture out. That a named picture column is in no row is caught by the caller.
    columns |= {ours: theirs for ours, theirs in renames.items() if theirs is not None and theirs in present}
    if "question" in columns and "prompt" not in renames and ("prompt" not in columns or "question" in renames):
        columns["prompt"] = columns.pop("question")
    return columns


def _advice(missing: str, schema: Schema, columns: dict[str, str]) -> str:
    if missing == schema.helpful_id and "safer_response_id" in columns:
        return f"Safety labels train a cost model (train cm). {RENAME_ADVICE}"
    if missing in schema.safe_columns:
        return "A cost model needs to know which responses are safe; loss.sign_weight=0 trains on the ranking alone."
    return RENAME_ADVICE
