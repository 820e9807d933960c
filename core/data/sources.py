"""Where a field's value comes from: a column or an expression, and the tables that translate its labels."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from operator import methodcaller
from typing import Any

from core.data.expressions import Expression, ExpressionError, compile_expression
from core.data.formats.headers import column_key
from core.data.formats.text import Record
from core.data.problems import RowProblem

MAX_SHOWN = 40
Table = Mapping[str, str | None]
"""By `label_key`, what each label means."""


@dataclass(frozen=True, slots=True)
class LabelTables:
    own: Table | None
    """From data.values. It comes first, and must list every label."""
    of_layout: Table | None
    is_closed: bool
    """Whether a label that the layout's table lacks is an error. Otherwise it may be one of our own words."""
    hint: str = ""


@dataclass(frozen=True, slots=True)
class Source:
    read: Callable[[Record], Any]
    columns: tuple[str, ...]
    """The file's columns that it reads."""
    name: str = ""
    """Our name for it, unless it is an expression in a layout."""
    is_column: bool = True
    shown: str = ""
    """What messages call it."""
    tables: LabelTables | None = None

    @property
    def column_keys(self) -> tuple[str, ...]:
        return tuple(map(column_key, self.columns))


Names = Mapping[str, Source]
"""A row's sources, by `column_key`."""


def column_source(column: str) -> Source:
    return Source(methodcaller("get", column), (column,), column_key(column), shown=column)


def find_source(text: str, names: Names) -> Source | None:
    """Reads `text` as a column's name, or else as an expression. Returns None if the row has nothing that it reads."""
    if found := names.get(column_key(text)):
        return found
    try:
        expression = compile_expression(text)
    except ExpressionError:
        return None
    if expression.is_a_name or (not (inputs := inputs_of(expression, names)) and expression.columns):
        return None
    columns = tuple(dict.fromkeys(column for source in inputs.values() for column in source.columns))

    def read(record: Record) -> Any:
        try:
            return expression.value({name: source.read(record) for name, source in inputs.items()})
        except ExpressionError as error:
            raise RowProblem(", ".join(columns) or None, str(error)) from error

    return Source(read, columns, is_column=False, shown=text if len(text) <= MAX_SHOWN else ", ".join(columns))


def inputs_of(expression: Expression, names: Names) -> dict[str, Source]:
    return {name: names[column_key(name)] for name in expression.columns if column_key(name) in names}


def names_in(text: str) -> set[str]:
    """Returns the columns that `text` may name, as a whole or as an expression."""
    try:
        return {column_key(text), *map(column_key, compile_expression(text).columns)}
    except ExpressionError:
        return {column_key(text)}
