"""A page as a tree of sections, and the Markdown of what goes in them."""

import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel

from scripts.reference.docstrings import Block, docstring_of

UNDESCRIBED = "This has no description:"
"""It stands in a page where the code gives none, and fails the test."""


@dataclass
class Section:
    title: str
    text: str = ""
    children: list["Section"] = field(default_factory=list)

    def child(self, title: str) -> "Section | None":
        return next((each for each in self.children if each.title == title), None)

    def add(self, block: Block, text: str) -> None:
        """Puts a block's text at the start of its section of this page. Only a subsection may be new."""
        section = self
        for title in block.place[1:]:
            if (found := section.child(title)) is None:
                if section is self:
                    raise LookupError(f"{block.file}: the page {block.place[0]} has no section {title}.")
                section.children.append(found := Section(title))
            section = found
        section.text = paragraphs(text, section.text)

    def markdown(self, level: int = 1) -> str:
        text = self.text if self.children else required(self.text, self.title)
        return paragraphs(f"{'#' * level} {self.title}", text, *(each.markdown(level + 1) for each in self.children))


def required(description: str | None, name: str) -> str:
    return description or f"{UNDESCRIBED} {name}"


def undescribed(page: str) -> list[str]:
    return re.findall(f"{UNDESCRIBED} .*", page)


def paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def code(text: object) -> str:
    return f"`` {text} ``" if "`" in str(text) else f"`{text}`"


def codes(names: Iterable[object]) -> str:
    return ", ".join(map(code, names))


def either(names: Sequence[object]) -> str:
    return " or ".join(filter(None, [codes(names[:-1]), codes(names[-1:])]))


def bullet(name: str, text: str) -> str:
    return f"- {name}: {textwrap.indent(text, '  ').lstrip()}"


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (headings, ["---"] * len(headings), *rows))


def block_text(block: Block, documents: list[type]) -> str:
    """Returns a block with its constants filled in, and with the list that its owner adds to it."""
    text = re.sub(r"\{([A-Z][A-Z_]+)\}", lambda match: _amount(block.lookup(match[1]), match[1]), block.text)
    owner = block.lookup(block.owner) if block.owner else None
    if isinstance(owner, type):
        return paragraphs(text, "\n".join(_field_bullets(owner, documents)))
    if isinstance(owner, dict):
        return paragraphs(text, "\n".join(bullet(code(key), f"{value}.") for key, value in owner.items()))
    members = owner if isinstance(owner, set | frozenset) else get_args(owner)
    return paragraphs(text, *(required(None, each) for each in sorted(members) if code(each) not in text))


def _amount(value: float, name: str) -> str:
    if name.endswith(("_BYTES", "_MEMORY")):
        return f"{value / 2**30:g} GiB" if value >= 2**30 else f"{value / 2**20:g} MiB"
    return f"{value:,.10g}"


def _fields_of(cls: type) -> dict[str, tuple[str, Any]]:
    """Returns each field's key in JSON and its type, by its name in Python."""
    if issubclass(cls, BaseModel):
        return {name: (each.alias or name, each.annotation) for name, each in cls.model_fields.items()}
    return {each.name: (each.name, each.type) for each in fields(cls)} if is_dataclass(cls) else {}


def _records_within(annotation: Any) -> Iterator[type]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for each in get_args(annotation):
        yield from _records_within(each)


def _field_bullets(cls: type, documents: list[type]) -> Iterator[str]:
    """A nested record's fields are listed under it, unless they are among those of one of the `documents`."""
    for name, (key, annotation) in _fields_of(cls).items():
        if key == "format_version":
            continue
        text = required(docstring_of(cls, name), f"{cls.__name__}.{name}")
        if get_origin(annotation) is Literal:
            text += f" It is {either(get_args(annotation))}."
        for record in _records_within(annotation):
            if not any(issubclass(document, record) for document in documents):
                text = "\n".join([text, *_field_bullets(record, documents)])
        yield bullet(code(key), text)
