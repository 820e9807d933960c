"""Reads numbers, labels and lists from cells, however a file spells them."""

import ast
import io
import json
import math
import re
import statistics
import tokenize
from contextlib import suppress
from itertools import pairwise
from typing import Any

YES_OR_NO = dict.fromkeys(("yes", "y", "true", "t", "1"), True) | dict.fromkeys(("no", "n", "false", "f", "0"), False)
# "1,500" is 1.5 in one country and 1500 in another, so that form is rejected.
DECIMAL_COMMA = re.compile(r"[+-]?\d+,(\d{1,2}|\d{4,})|[+-]?0,\d+")
GROUPED_BY_COMMA = re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+")
GROUPED_BY_POINT = re.compile(r"[+-]?[1-9]\d{0,2}\.\d{3}")


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or value == [] or (isinstance(value, float) and math.isnan(value))  # pandas writes NaN


def as_number(value: Any) -> float | None:
    if isinstance(value, str):
        value = value.strip().replace("\N{MINUS SIGN}", "-").replace("\N{FULLWIDTH FULL STOP}", ".")
        value = value.replace(",", ".") if DECIMAL_COMMA.fullmatch(value) else value
    with suppress(TypeError, ValueError, OverflowError):
        if not isinstance(value, bool) and math.isfinite(number := float(value)):
            return number + 0.0  # turns -0.0 into 0.0, because the two would hash differently
    return None


def as_yes_or_no(value: Any) -> bool | None:
    return YES_OR_NO.get(f"{number:g}" if (number := as_number(value)) is not None else str(value).strip().lower())


def mean_of(numbers: list[float]) -> float:
    """Exact, so that equal ratings stay a tie and large ones cannot overflow."""
    return numbers[0] if len(numbers) == 1 else statistics.mean(numbers)


def label_key(value: Any) -> str:
    """Normalizes a label for matching: 1, 1.0 and "1" are one label, and so are "Model A" and "model_a"."""
    if (number := as_number(value)) is not None:
        return repr(number).removesuffix(".0")
    return " ".join(str(value).lower().replace("_", " ").split())


def parse_literal(value: Any) -> Any:
    """Parses a list or object that a text cell holds as JSON or a Python literal. Returns other values unchanged."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for parse in (json.loads, _python_literal):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(value.strip())
    return value


def _python_literal(text: str) -> Any:
    tree = ast.parse(text, mode="eval")
    # NumPy prints ['a' 'b'] with no comma, which Python would read as the single string 'ab'.
    kinds = [token.type for token in tokenize.generate_tokens(io.StringIO(text).readline) if token.type != tokenize.NL]
    if (tokenize.STRING, tokenize.STRING) in pairwise(kinds):
        raise ValueError("the items have no commas between them")
    return ast.literal_eval(tree)
