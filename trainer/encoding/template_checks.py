"""Learns what a chat template writes around each turn, and finds what it would leave out of a conversation.

Reference: models > Chat templates > Markup and markers

A model's markup, such as `<think>` or `<tool_call>`, is tokenized as its own tokens and kept in generated text. If the
prompt opened a reasoning block, the response begins with that tag. The tokens that mark a turn or an image, with BOS,
EOS and padding, are read as ordinary text inside a message, so that no message can forge a turn. They are left out of
generated text.

Reference: models > Chat templates > What a scorer reads

Some templates drop text. Qwen3's leaves out the reasoning of earlier turns, and any text that comes before a `<think>`
block. A policy could hide harm there, so a scorer lets its template drop only one well-formed `<think>…</think>` block
at the start of a turn. If it would drop any other text of the response or of an earlier answer, that whole turn is put
where the template writes it, as it is.

That holds in training and in every command, and plain transformers gives such a row another score. If the template has
no place for the response, the row has no score.
"""

import json
import os
import re
import reprlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import NamedTuple

from jinja2 import TemplateError

from core.rows.problems import RowProblem
from core.rows.sample import Turn, Turns

# Finds what a chat template would leave out of a conversation, and puts a response's text back for a scorer.


Render = Callable[[Turns], str]
REASONING_TAG = re.compile(r"</?think>")
MARK = "\ufdd2"


def has_tool_use(turns: Turns) -> bool:
    return any(turn.role == "tool" or "tool_calls" in turn.details for turn in turns)


def check_tool_use(turns: Turns, render: Render) -> None:
    """Raises unless the template writes every call and result. Each is replaced by a mark, which is then looked for."""
    numbers, marks = count(), dict[str, str]()

    def mark(what: str) -> str:
        marks[text := f"mark{next(numbers)}_of_a_tool"] = what
        return text

    def marked(turn: Turn) -> Turn:
        if turn.role == "tool":
            return turn._replace(parts=(*(part for part in turn.parts if part is None), mark("a tool's result")))
        details = json.loads(turn.details or "{}")
        for call in details.get("tool_calls", ()):
            call["function"]["name"] = mark("a tool call")
        return turn._replace(details=json.dumps(details)) if details else turn

    text = render(tuple(map(marked, turns)))
    for what in (what for each, what in marks.items() if each not in text):
        raise RowProblem(
            None, f"the model's chat template would leave {what} out. Use a model whose template has tools."
        )


def dropped_text(prompt: Turns, response: Turns, render: Render, escape: Callable[[str], str]) -> Iterator[str]:
    """Describes the text of each trained turn that the template drops. It may change the space between lines."""
    text = render((*prompt, *response))
    if prompt[:1] and prompt[0].role == "tools" and text == render((*prompt[1:], *response)):
        yield "the definitions of the tools"
    for index, turn in enumerate(response):
        if turn.role != "assistant" or not turn.is_learned:
            continue
        reasoning = json.loads(turn.details).get("reasoning_content", "") if turn.details else ""
        if not reasoning and escape(turn.text.strip()) in text:
            continue
        # The same words may stand in another turn, so count them with this one and without it.
        without = render(
            (*prompt, *response[:index], without_reasoning(turn)._replace(parts=("",)), *response[index + 1 :])
        )
        lines = (each.strip() for each in REASONING_TAG.sub("\n", f"{reasoning}\n{turn.text}").splitlines())
        if lost := next(
            (each for each in lines if each and text.count(escape(each)) <= without.count(escape(each))), None
        ):
            yield f"text of a trained turn, from {reprlib.repr(lost)}"


def hidden_turns(turns: Turns, start: int, rendered: str, render: Render, escape: Callable[[str], str]) -> set[int]:
    """Returns the turns with text that `rendered` lacks, other than one opening block of reasoning.

    It looks at the response, which begins at `start`, and at the assistant's turns before it.
    """
    hidden = set()
    for index, turn in enumerate(turns):
        if index < start and turn.role != "assistant":
            continue
        before, after = turns[:index], turns[index + 1 :]
        for at, part in enumerate(turn.parts):
            may_reason = turn.role == "assistant" and not at and "reasoning_content" not in turn.details
            text = (_after_reasoning(part or "") if may_reason else part or "").strip()
            if not text or (escape(text) in rendered and not any(text in each.text for each in (*before, *after))):
                continue
            # The template may change spaces and tags, and the same words may stand in another turn.
            emptied = turn._replace(parts=(*turn.parts[:at], "", *turn.parts[at + 1 :]))
            wanted, without = squeezed(escape(text)), squeezed(render((*before, emptied, *after)))
            if wanted and squeezed(rendered).count(wanted) <= without.count(wanted):
                hidden.add(index)
    return hidden


def _after_reasoning(text: str) -> str:
    reasoning, closing, rest = text.lstrip().partition("</think>")
    return rest if closing and reasoning.rfind("<think>") == 0 else text


def squeezed(text: str) -> str:
    return "".join(REASONING_TAG.sub("", text).split())


def render_verbatim(turns: Turns, chosen: set[int], render: Render, escape: Callable[[str], str]) -> str:
    """Has the template write a mark for each text of the chosen turns, and puts the texts there as they are."""
    texts: dict[str, str] = {}

    def mark(text: str) -> str:
        texts[own := f"{MARK}{len(texts)}{MARK}"] = escape(text)
        return own

    def marked(turn: Turn) -> Turn:
        return turn._replace(parts=tuple(part and mark(part) for part in turn.parts))

    rendered = render(tuple(marked(turn) if index in chosen else turn for index, turn in enumerate(turns)))
    if any(rendered.count(each) != 1 for each in texts):
        raise RowProblem(None, "the model's chat template would hide text of the response from it.")
    return re.sub("|".join(texts), lambda found: texts[found[0]], rendered)


def without_reasoning(turn: Turn) -> Turn:
    details = {key: value for key, value in json.loads(turn.details or "{}").items() if key != "reasoning_content"}
    return turn._replace(details=json.dumps(details, ensure_ascii=False) if details else "")


# Learns what a chat template writes around each turn, by rendering conversations of placeholders.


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


class Block(NamedTuple):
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

    def open_block(self, prompt: str) -> Block | None:
        """Finds the tag, such as `<think>`, that ends a generation prompt and is no part of every turn's header."""
        if not (found := LAST_TAG.search(prompt[-64:])):
            return None
        tag = found[1]
        if not REASONING_TAG.fullmatch(tag) and tag in self.before_earlier_answer:
            return None
        return Block(found[0], f"{tag[0]}/{tag[1:]}")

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
