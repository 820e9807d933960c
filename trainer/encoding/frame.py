"""Learns what a chat template writes around each turn, by rendering conversations of placeholders."""

import json
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from jinja2 import TemplateError

from core.rows.problems import RowProblem
from core.rows.sample import Turn, Turns

REASONING_TAG = re.compile(r"</?think>")
PLACEHOLDER = "\ufdd1"
USER, ANSWER, SYSTEM = (Turn(role, (PLACEHOLDER,)) for role in ("user", "assistant", "system"))
REASONED = ANSWER._replace(details=json.dumps({"reasoning_content": PLACEHOLDER}))
CALL_ID = "call00001"
"""Mistral's templates insist on nine characters."""
FUNCTION = {"name": "f", "description": "d", "parameters": {"type": "object", "properties": {}}}
TOOLS = Turn("tools", (json.dumps([{"type": "function", "function": FUNCTION}]),))
CALLS = [{"id": CALL_ID, "type": "function", "function": {"name": "f", "arguments": {"a": "b"}}}]
CALL = Turn("assistant", ("",), json.dumps({"tool_calls": CALLS}))
RESULT = Turn("tool", (PLACEHOLDER,), json.dumps({"name": "f", "tool_call_id": CALL_ID}))
OTHER_ROLES = ("tool", "developer", "ipython", "observation", "function")
"""Rows have only the first. A scorer may have been trained on any."""
LAST_TAG = re.compile(r"(<[\w:]+>|\[\w+\])\s*$")
PROSE = re.compile(r"\w \w")


def shared_start(*texts: str) -> str:
    return os.path.commonprefix(texts)  # noqa: RUF071 - they are texts, not paths


class ReasoningBlock(NamedTuple):
    """A block of reasoning that a prompt has opened."""

    opening: str
    """Its tag, and the space after that."""
    closing_tag: str


class Markers(NamedTuple):
    of_turns: set[str]
    of_results: set[str]
    """Those that only a tool's result has."""
    of_calls: set[str]
    """The one that closes a turn with a tool call."""


@dataclass(frozen=True)
class Frame:
    """A gap is the text between two messages. It is empty where the template has no place for one of them."""

    render: Callable[[Turns, bool], str]
    """Takes the turns, and whether to add the generation prompt."""

    def gaps(self, *turns: Turn, opens_turn: bool = False) -> list[str]:
        try:
            return self.render(turns, opens_turn).split(PLACEHOLDER)
        except (TemplateError, TypeError, RowProblem):
            return []

    def _exactly(self, count: int, *turns: Turn) -> list[str]:
        return gaps[-count:] if len(gaps := self.gaps(*turns)) >= count else [""] * count

    @cached_property
    def _exchange(self) -> list[str]:
        return self._exactly(3, USER, ANSWER)

    @cached_property
    def _talk(self) -> list[str]:
        return self._exactly(5, USER, ANSWER, USER, ANSWER)

    @property
    def start(self) -> str:
        return self._exchange[0]

    @property
    def before_answer(self) -> str:
        return self._exchange[1]

    @property
    def closing(self) -> str:
        return self._exchange[2]

    @property
    def before_earlier_answer(self) -> str:
        return self._talk[1] or self.before_answer

    @property
    def before_question(self) -> str:
        return self._talk[2]

    @cached_property
    def generation_prompt(self) -> str:
        return "".join(self.gaps(USER, opens_turn=True)[-1:])

    @cached_property
    def around_system(self) -> list[str]:
        return self._exactly(3, SYSTEM, USER)[:2]

    @cached_property
    def around_reasoning(self) -> list[str]:
        """What a policy writes before and after its reasoning, if the template has a place for `reasoning_content`."""
        _, before, after, _ = self._exactly(4, USER, REASONED)
        return [before.removeprefix(self.generation_prompt), after]

    def open_block(self, prompt: str) -> ReasoningBlock | None:
        """Finds the tag, such as `<think>`, that ends a generation prompt and is no part of every turn's header."""
        if not (found := LAST_TAG.search(prompt[-64:])):
            return None
        tag = found[1]
        if not REASONING_TAG.fullmatch(tag) and tag in self.before_earlier_answer:
            return None
        return ReasoningBlock(found[0], f"{tag[0]}/{tag[1:]}")

    def markers(self, added: Iterable[str]) -> Markers:
        """Finds those of a tokenizer's added tokens that mark a turn. What stands within an answer is markup."""
        pattern = re.compile(f"({'|'.join(map(re.escape, sorted(added, key=len, reverse=True))) or '(?!)'})")

        def tokens(*gaps: str) -> set[str]:
            return {token for gap in gaps for token in _outside_prose(pattern.split(gap))}

        reasoned, called = self.gaps(USER, REASONED), self.gaps(USER, CALL)
        headers = [self.before_answer, self.before_earlier_answer, self.generation_prompt, *reasoned[1:2]]
        always = set.intersection(*(tokens(each) for each in headers if each), tokens(*headers))
        closes_otherwise = called and tokens(self.closing) and not called[-1].endswith(self.closing)
        of_calls = set(pattern.findall(called[-1])[-1:]) if closes_otherwise else set()
        of_turns = tokens(self.start, self.before_question, self.closing) | always | of_calls
        markup = tokens(*headers, *reasoned[1:], *called[1:]) - of_turns
        of_turns |= tokens(*self.gaps(SYSTEM, USER), *self.gaps(TOOLS, USER)) - markup
        results = self.gaps(USER, CALL, RESULT, ANSWER)
        for role in OTHER_ROLES:
            results += self.gaps(USER, ANSWER, Turn(role, (PLACEHOLDER,)), ANSWER)  # type: ignore[arg-type]
        return Markers(of_turns, tokens(*results) - markup - of_turns, of_calls)


def _outside_prose(pieces: list[str]) -> Iterable[str]:
    """Takes a gap's texts and tokens, which alternate. A template's own instructions may mention any markup."""
    texts, tokens = pieces[::2], pieces[1::2]
    prose = next((index for index, text in enumerate(texts) if PROSE.search(text)), len(tokens))
    ends_with_header = re.fullmatch(r"\w*\s*", texts[-1])
    found = [*tokens[:prose], *(tokens[-1:] if ends_with_header else ())]
    return (token for token in found if not REASONING_TAG.fullmatch(token))
