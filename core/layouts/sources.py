"""Where a field's value comes from: a column or an expression, and the tables that translate its labels.

Reference: layouts > Mappings > Expressions

An expression is [JMESPath](https://jmespath.org), and reads the row's columns by name. Text goes in single quotes, a
number in backticks, and a name with spaces or dots in double quotes:

```sh
scorewright check rows.csv "data.where=language == 'en' && \\"star rating\\" >= \\`4\\`"
```

It differs from the standard in ways that make a table read like JSON:

- A text cell that holds JSON is parsed when the expression looks inside it.
- Text is compared with a number or a boolean by its meaning, and a blank cell equals `null`. `true`, `false` and `null`
  need no backticks.
- In `data.where`, 0, `no` and `false` are false, so `data.where=label` keeps the rows whose label is true.
- `list[*].key` keeps a null for an item that lacks the key, so that a response never gets another's score.

An expression may have 1,000 characters, and may make at most 1,000 copies of a row's values.
"""

import math
import re
import reprlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from operator import methodcaller
from typing import Any

import jmespath
from jmespath import exceptions, functions, visitor

from core.rows.problems import RowProblem
from core.rows.values import as_number, as_yes_or_no, is_blank, parse_literal
from core.tables.headers import column_key
from core.tables.text import Record

# Compiles and evaluates the JMESPath expressions of layouts, `data.columns` and `data.where`.


MAX_CHARACTERS = 1000
MAX_FAN_OUT = 1000
"""How many copies of a row an expression may make. `[@, @] | [@, @] | ...` would double it at every step."""
CHAINS = ("subexpression", "index_expression", "pipe", "projection", "value_projection", "filter_projection", "flatten")
"""The nodes that apply their later children to the result of their first."""
READS_A_LIST = {"map": 1, "join": 1} | dict.fromkeys(
    ("avg", "keys", "max", "max_by", "min", "min_by", "reverse", "sort", "sort_by", "sum", "values"), 0
)
"""By function, the argument that must be a list or an object."""
WORDS = {"true": True, "false": False, "null": None}
Node = Any
"""A node of the syntax tree: a dict with a type, children and perhaps a value."""


class ExpressionError(Exception):
    pass


class _Functions(functions.Functions):
    @functions.signature({"types": []})
    def _func_to_number(self, value: Any) -> float | None:
        return as_number(value)


class _Interpreter(visitor.TreeInterpreter):
    def visit_projection(self, node: Node, value: Any) -> Any:
        """Keeps nulls, which JMESPath drops: a response with no score must not get the next one's."""
        base = self.visit(node["children"][0], value)
        return [self.visit(node["children"][1], each) for each in base] if isinstance(base, list) else None

    def visit_comparator(self, node: Node, value: Any) -> Any:
        """Compares text with a number or a boolean by its meaning, since a table has only text."""
        left, right = (None if is_blank(each := self.visit(side, value)) else each for side in node["children"])
        if left is None or right is None:
            return (left is right) == (node["value"] == "eq") if node["value"] in ("eq", "ne") else None
        if isinstance(left, bool) or isinstance(right, bool):
            left, right = as_yes_or_no(left), as_yes_or_no(right)
        elif None not in (numbers := (as_number(left), as_number(right))):
            is_text = isinstance(left, str) and isinstance(right, str) and node["value"] in ("eq", "ne")
            left, right = (left, right) if is_text else numbers
        return self.COMPARATOR_FUNC[node["value"]](left, right)


class _Filter(_Interpreter):
    """In a filter 0, "no" and "FALSE" are false, so that `data.where=label` keeps the same rows of every format."""

    def _is_false(self, value: Any) -> bool:
        return is_blank(value) or value == {} or as_yes_or_no(value) is False

    def visit_not_expression(self, node: Node, value: Any) -> bool:
        return self._is_false(self.visit(node["children"][0], value))

    def accepts(self, node: Node, value: Any) -> bool:
        return not self._is_false(self.visit(node, value))


OPTIONS = visitor.Options(custom_functions=_Functions())
INTERPRETER, FILTER = _Interpreter(OPTIONS), _Filter(OPTIONS)


@dataclass(frozen=True)
class Expression:
    text: str
    tree: Node
    columns: dict[str, bool]
    """The columns that it reads, each with whether it looks inside. Only then is JSON in a text cell parsed."""

    @property
    def is_a_name(self) -> bool:
        return bool(self.tree["type"] == "field" and self.tree["value"] == self.text)

    def value(self, cells: Mapping[str, Any], parses_text: bool = True) -> Any:
        return self._run(INTERPRETER.visit, cells, parses_text)

    def accepts(self, cells: Mapping[str, Any]) -> bool:
        return bool(self._run(FILTER.accepts, cells, True))

    def _run(self, visit: Any, cells: Mapping[str, Any], parses_text: bool) -> Any:
        row = {
            name: parse_literal(each) if parses_text and self.columns[name] else each for name, each in cells.items()
        }
        try:
            return visit(self.tree, row)
        except exceptions.JMESPathTypeError as error:
            found = f"{' or '.join(error.expected_types)}, and found {reprlib.repr(error.current_value)}"
            raise ExpressionError(f"in {self.text}, {error.function_name}() expected {found}.") from error
        except (TypeError, ValueError, OverflowError) as error:
            raise ExpressionError(f"{self.text} cannot be evaluated: {error}.") from error


@lru_cache(maxsize=256)
def compile_expression(text: str) -> Expression:
    if len(text) > MAX_CHARACTERS:
        raise ExpressionError(f"it has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}.")
    try:
        tree = jmespath.compile(text).parsed
        columns: dict[str, bool] = {}
        for name, is_opened in _columns(tree, False):
            columns[name] = columns.get(name, False) or is_opened
        fan_out = _fan_out(tree)
    except exceptions.JMESPathError as error:
        advice = " A number goes in backticks, as in score > `3`." if re.search(r"[<>=]\s*-?\d", text) else ""
        advice += ' A name with a space goes in double quotes, as in "my column".' * bool(re.search(r"\w \w", text))
        where = f" at character {position + 1}" if (position := getattr(error, "lex_position", None)) else ""
        raise ExpressionError(f"it is not valid JMESPath{where}.{advice}") from error
    except RecursionError as error:
        raise ExpressionError("it is nested too deeply.") from error
    if fan_out > MAX_FAN_OUT:
        raise ExpressionError(f"it could copy a row over {MAX_FAN_OUT:,} times.")
    return Expression(text, tree, columns)


def _children(node: Node) -> list[Node]:
    return [each for each in node["children"] if isinstance(each, dict)]  # a slice's children are numbers


def _columns(node: Node, is_opened: bool) -> Iterator[tuple[str, bool]]:
    """Yields the fields that are read from the row itself."""
    kind, children = node["type"], _children(node)
    if kind == "field" and node["value"] not in WORDS:
        yield node["value"], is_opened
    elif kind in ("current", "identity"):
        raise ExpressionError("it reads the whole row. Name the columns that it needs.")
    elif kind == "flatten" and children[0]["type"] == "multi_select_list":
        yield from (found for each in _children(children[0]) for found in _columns(each, True))
    elif kind in CHAINS:
        yield from _columns(children[0], True)
    elif kind == "function_expression":
        for index, each in enumerate(children):
            if each["type"] != "expref":
                yield from _columns(each, READS_A_LIST.get(node["value"]) == index)
    elif kind == "expref":
        raise ExpressionError("& belongs only in the arguments of a function, such as sort_by().")
    else:
        yield from (found for each in children for found in _columns(each, is_opened and kind == "or_expression"))


def _fan_out(node: Node) -> int:
    """Also checks the functions' names, and reads the words true, false and null as people mean them."""
    if node["type"] == "field" and node["value"] in WORDS:
        node.update(type="literal", value=WORDS[node["value"]])
    if node["type"] == "function_expression" and node["value"] not in functions.Functions.FUNCTION_TABLE:
        raise ExpressionError(f"JMESPath has no function {node['value']}().")
    sizes = list(map(_fan_out, _children(node)))
    if node["type"] == "function_expression" and node["value"] in ("map", "to_string"):
        return 2 * math.prod(sizes)  # each to_string doubles the backslashes
    return math.prod(sizes) if node["type"] in CHAINS else max(1, sum(sizes))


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
            raise RowProblem(", ".join(columns) or None, str(error), fault="bad_expression") from error

    return Source(read, columns, is_column=False, shown=text if len(text) <= MAX_SHOWN else ", ".join(columns))


def inputs_of(expression: Expression, names: Names) -> dict[str, Source]:
    return {name: names[column_key(name)] for name in expression.columns if column_key(name) in names}


def names_in(text: str) -> set[str]:
    """Returns the columns that `text` may name, as a whole or as an expression."""
    try:
        return {column_key(text), *map(column_key, compile_expression(text).columns)}
    except ExpressionError:
        return {column_key(text)}
