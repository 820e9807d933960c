"""Finds what a chat template would leave out of a conversation, and puts a response's text back for a scorer.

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
import re
import reprlib
from collections.abc import Callable, Iterator
from itertools import count

from core.rows.problems import RowProblem
from core.rows.sample import Turn, Turns
from trainer.encoding.frame import REASONING_TAG

Render = Callable[[Turns], str]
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
    if what := next((what for each, what in marks.items() if each not in text), None):
        raise RowProblem(
            None,
            f"the model's chat template would leave {what} out. Use a model whose template has tools.",
            fault="template_drops_tools",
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
        raise RowProblem(
            None, "the model's chat template would hide text of the response from it.", fault="template_hides_response"
        )
    return re.sub("|".join(texts), lambda found: texts[found[0]], rendered)


def without_reasoning(turn: Turn) -> Turn:
    details = {key: value for key, value in json.loads(turn.details or "{}").items() if key != "reasoning_content"}
    return turn._replace(details=json.dumps(details, ensure_ascii=False) if details else "")
