"""Finds what a chat template would leave out of a conversation."""

import json
import re
import reprlib
from collections.abc import Callable, Iterator
from itertools import count

from core.data.problems import RowProblem
from core.data.rows import Turn, Turns

Render = Callable[[Turns], str]
REASONING_TAG = re.compile(r"</?think>")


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


def without_reasoning(turn: Turn) -> Turn:
    details = {key: value for key, value in json.loads(turn.details or "{}").items() if key != "reasoning_content"}
    return turn._replace(details=json.dumps(details, ensure_ascii=False) if details else "")
