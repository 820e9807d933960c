"""Parses the YAML of recipes and layouts."""

import json
import re
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from core.base.errors import BadInput
from core.recipe.data_sections import Layout

MAX_REPEATED_VALUES, MAX_CHARACTERS = 5_000, 10_000_000
SLIPS = {
    re.compile("```"): "Remove the lines that start with ```, which are Markdown.",
    re.compile(r" *\t|[^#]*:\t"): "YAML takes no tabs there. Replace them with spaces.",
    re.compile(r"[ -]*\xa0|[^#]*:\xa0"): "It has no-break spaces, as a web page does. Type them again.",
}
"""What pasted or typed YAML may have, which the parser reports in other words and often on a later line."""


class TextLoader(yaml.BaseLoader):
    """Loads every scalar as a string and leaves the types to the schema: YAML 1.1 misreads `3e-5`, `no` and `0123`."""

    def construct_document(self, node: yaml.Node) -> Any:
        _refuse_if_too_large(node)
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


class TooLarge(yaml.YAMLError):
    pass


def _refuse_if_too_large(document: yaml.Node) -> None:
    """Walks the document as its readers will, with each alias written out. Ten lines of aliases can mean gigabytes."""
    seen, waiting, repeated, characters = {document}, [(document, 0)], 0, 0
    while waiting:
        node, key_length = waiting.pop()
        characters += key_length + len(node.value)  # a value is known by its whole dotted key
        if isinstance(node, yaml.MappingNode):
            inner = [(each, key_length + len(key.value)) for key, value in node.value for each in (key, value)]
        else:
            inner = [(each, key_length) for each in node.value] if isinstance(node, yaml.SequenceNode) else []
        for each, _ in inner:
            repeated += each in seen
            seen.add(each)
        if repeated > MAX_REPEATED_VALUES:
            raise TooLarge(f"its aliases (*NAME) repeat more than {MAX_REPEATED_VALUES:,} keys and values")
        if characters > MAX_CHARACTERS:
            raise TooLarge(f"written out as KEY=VALUE, it has more than {MAX_CHARACTERS:,} characters")
        waiting += inner


def parse_yaml(text: bytes | str, place: str) -> Any:
    try:
        return yaml.load(text, TextLoader)
    except yaml.MarkedYAMLError as error:
        written = text if isinstance(text, str) else text.decode(json.detect_encoding(text), "replace")
        number = error.problem_mark.line + 1 if error.problem_mark else 0
        for at, each in enumerate(written.splitlines()[:number], start=1):
            if advice := next((advice for slip, advice in SLIPS.items() if slip.match(each)), None):
                raise BadInput(f"{place}, line {at}: this is not valid YAML.", advice, cause="not_yaml") from error
        line = f", line {number}" if number else ""
        hint = "Fix the YAML there. Put quotes around an expression that has brackets, quotes or a colon."
        raise BadInput(f"{place}{line}: {error.problem}.", hint, cause="bad_yaml") from error
    except TooLarge as error:
        raise BadInput(
            f"{place} is too large: {error}.",
            "Use fewer aliases, and none inside its own anchor.",
            cause="yaml_too_large",
        ) from error
    except (yaml.YAMLError, RecursionError) as error:
        raise BadInput(f"{place} is not YAML text.", "Save it as UTF-8.", cause="not_text") from error


def read_yaml(path: Path) -> Any:
    try:
        return parse_yaml(path.read_bytes(), str(path))
    except OSError as error:
        raise BadInput(f"{path} cannot be read: {error.strerror}.", cause="unreadable") from error


def read_layout(path: Path) -> Layout:
    hint = "docs/reference/layouts.md describes a layout file."
    if not isinstance(content := read_yaml(path), dict):
        raise BadInput(f"{path} is not a layout: it has no `columns`.", hint, cause="not_a_layout")
    try:
        return Layout.model_validate({"name": path.stem} | content)
    except ValidationError as error:
        first = error.errors()[0]
        raise BadInput(
            f"{path}, key {'.'.join(map(str, first['loc'][:2]))}: {first['msg']}.", hint, cause="bad_layout"
        ) from error
