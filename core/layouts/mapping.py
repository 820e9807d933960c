"""What the user says about a data set's columns: `data.columns`, `data.values`, `data.where` and `data.layout`.

Reference: layouts > Mappings

`data.columns`, `data.values` and `data.where` read any file. These three read Stanford Human Preferences, WebGPT's
comparisons and Nectar:

```sh
scorewright check shp.parquet data.columns.prompt=history data.columns.response_a=human_ref_A \\
    data.columns.response_b=human_ref_B data.columns.winner=labels 'data.values.winner={1: a, 0: b}'
scorewright check webgpt.jsonl data.columns.prompt=question.full_text \\
    'data.columns.responses=[answer_0, answer_1]' 'data.columns.scores=[score_0, score_1]'
scorewright check nectar.parquet data.columns.responses=answers
```

Several columns can make one label. The first command counts one column for each annotator as votes. The second reads a
label that is spread over three columns of 0 and 1:

```sh
scorewright check votes.xlsx 'data.columns.winner=[Ann, Bo, "Third opinion"]' \\
    'data.values.winner={left: a, right: b, same: tie}'
scorewright check battles.csv \\
    "data.columns.winner=(winner_model_a == true && 'a') || (winner_model_b == true && 'b') \\
    || (winner_tie == true && 'tie') || null"
```

In a recipe the same keys go under `data:`, and in a mix under each set. `score`, `eval`, `generate` and `best-of-n`
take them too, and `serve` takes all but `data.where`. A mapping that names a column which no row has, or an expression
that is null in every row, is an error.
"""

import difflib
import re
import shlex
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import NoReturn, Self

from core.base.errors import BadInput
from core.layouts.catalog import alternatives, known_names, named_layout, reserved_names
from core.layouts.sources import (
    Expression,
    ExpressionError,
    Source,
    Table,
    column_source,
    compile_expression,
    find_source,
    names_in,
)
from core.recipe.data_sections import DataSection, Layout, Values
from core.rows.problems import ColumnsProblem
from core.rows.values import label_key
from core.tables.headers import column_key
from core.tables.text import Record

RENAME_ADVICE = "data.columns.FIELD=COLUMN reads a field from your column, as in data.columns.prompt=query."
ALSO_LABELS = {"better", "preferred", "safer", "safe", "unsafe", "harmful"}
"""Names of columns that stand in cells just as often, so that they are no sign of a header."""
IMAGES = ("image", "images")
MAX_COLUMNS_LISTED, MAX_NAME_SHOWN = 25, 40


@dataclass(frozen=True)
class UserMapping:
    columns: dict[str, str | None]
    values: dict[str, Table]
    filters: tuple[Expression, ...]
    layout: Layout | None

    @classmethod
    def of(cls, settings: DataSection) -> Self:
        for name, theirs in settings.columns.items():
            if theirs and name not in known_names():
                raise BadInput(
                    f"data.columns.{name}: no schema has a column {name}.", RENAME_ADVICE, cause="unknown_field"
                )
        layout = named_layout(settings.layout, "data.layout") if settings.layout else None
        filters = {"data.where": settings.where, "data.layout.where": layout.where if layout else None}
        return cls(
            {column_key(name): theirs for name, theirs in settings.columns.items()},
            {column_key(name): table for name, table in label_tables(settings.values).items()},
            tuple(_compiled(key, text) for key, text in filters.items() if text),
            layout,
        )

    @property
    def known_columns(self) -> set[str]:
        """The names by which a table's header is found."""
        texts = [*filter(None, self.columns.values()), *self._layout_texts, *(each.text for each in self.filters)]
        named = (name for text in texts for name in names_in(text))
        return {*known_names() - ALSO_LABELS, *named}

    @property
    def _layout_texts(self) -> list[str]:
        return [text for name in self.layout.columns for text in alternatives(self.layout, name)] if self.layout else []

    @property
    def leaves_images_out(self) -> bool:
        return not self.columns.keys().isdisjoint(IMAGES) and not any(map(self.columns.get, IMAGES))

    def keeps(self, record: Record) -> bool:
        by_key = {column_key(column): value for column, value in record.items()}
        try:
            return all(
                each.accepts({name: by_key.get(column_key(name)) for name in each.columns}) for each in self.filters
            )
        except ExpressionError as error:
            raise ColumnsProblem(None, f"data.where: {error}", fault="bad_expression") from error

    def names(self, present: Collection[str]) -> dict[str, Source]:
        """Returns the sources of a row with these columns, under the names that `data.columns` gives them."""
        by_key: dict[str, Source] = {}
        for column in present:
            if (first := by_key.setdefault(key := column_key(column), column_source(column))).shown == column:
                continue
            twice = _SpelledTwice(first.columns[0], column)
            if key in reserved_names():
                twice({})
            by_key[key] = replace(first, read=twice)
        # A renamed column may be absent, as in a row with no image. `check_seen` rejects one that no row has.
        found = {ours: find_source(theirs, by_key) for ours, theirs in self.columns.items() if theirs}
        given = {ours: replace(source, name=ours) for ours, source in found.items() if source}
        # A label's column may give the margin too.
        shared = {"margin"} if column_key(self.columns.get("margin") or "") not in reserved_names() else set()
        taken = {each.columns for ours, each in given.items() if each.is_column and ours not in shared}
        hidden = {*self.columns, *(() if self.columns.keys().isdisjoint(IMAGES) else IMAGES)}
        return {key: each for key, each in by_key.items() if key not in hidden and each.columns not in taken} | given

    def check_seen(self, seen: Collection[str], inner_keys: Collection[str]) -> None:
        """Raises if the mapping names a column that no row has."""
        keys, columns = set(map(column_key, seen)), listed(sorted(seen))
        for ours, theirs in self.columns.items():
            if theirs is None and ours not in keys and ours not in known_names() and ours not in inner_keys:
                raise BadInput(f"data.columns.{ours}: no row has a column {ours}.", columns, cause="no_such_column")
            if theirs is not None and column_key(theirs) not in keys:
                _refuse_unseen(f"data.columns.{ours}", theirs, keys, columns)
        for each in self.filters:
            _refuse_unseen("data.where", each.text, keys, columns)
        for text in self._layout_texts:
            if column_key(text) not in keys and _looks_like_expression(text):
                _compiled("data.layout", text)


@dataclass(frozen=True)
class _SpelledTwice:
    first: str
    second: str

    def __call__(self, record: Record) -> NoReturn:
        raise ColumnsProblem(
            self.second,
            f"{self.first!r} is the same name, spelled another way. Keep one of them.",
            fault="repeated_column",
        )


def label_tables(values: Values) -> dict[str, Table]:
    tables: dict[str, dict[str, str | None]] = {name: {} for name in values}
    for name, table in values.items():
        for label, meaning in table.items():
            if tables[name].setdefault(label_key(label), meaning) != meaning:
                raise BadInput(
                    f"data.values.{name} gives the label {label!a} two meanings.",
                    "Case is ignored.",
                    cause="ambiguous_label",
                )
    return dict(tables)


def setting(key: str, value: str) -> str:
    """Writes an override so that it can be pasted into a shell."""
    return shlex.quote(f"data.{key}={value}")


def listed(columns: Sequence[str]) -> str:
    """A sentence that names a file's columns, on one line however many there are."""
    names = [" ".join(each[:MAX_NAME_SHOWN].split()) for each in columns[:MAX_COLUMNS_LISTED]]
    more = f" and {len(columns) - len(names):,} more" if len(columns) > len(names) else ""
    return f"The columns are: {', '.join(names) or 'none'}{more}."


def as_field(column: str) -> str:
    """Writes a column's name for a JMESPath expression."""
    key = column_key(column)
    return key if re.fullmatch(r"[a-z_][a-z0-9_]*", key) else '"{}"'.format(key.replace('"', '\\"'))


def _looks_like_expression(text: str) -> bool:
    return bool(re.search(r"[\[(|`=]|^&", text))


def _compiled(key: str, text: str) -> Expression:
    try:
        return compile_expression(text)
    except ExpressionError as error:
        raise BadInput(
            f"{key}={text[:200]}: {error}",
            "docs/reference/layouts.md has examples of expressions.",
            cause="bad_expression",
        ) from error


def _refuse_unseen(key: str, text: str, seen: set[str], columns: str) -> None:
    try:
        named = list(compile_expression(text).columns)
    except ExpressionError as error:
        if _looks_like_expression(text):
            raise BadInput(
                f"{key}: no row has a column {text[:200]}. As an expression, {error}", columns, cause="no_such_column"
            ) from error
        named = [text[:200]]
    if missing := [each for each in named if column_key(each) not in seen]:
        name = missing[0]
        nearest = "".join(f" The nearest is {each}." for each in difflib.get_close_matches(column_key(name), seen, n=1))
        quotes = f" To compare with text, put it in single quotes: '{name}'." if "==" in text or "!=" in text else ""
        several = " Several columns go in brackets, as in [first, second]." if "," in name else ""
        raise BadInput(
            f"{key}: no row has a column {name}.{nearest}", columns + quotes + several, cause="no_such_column"
        )
