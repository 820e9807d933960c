"""Reads a row's prompt and responses from its cells, wherever the layout puts them."""

from dataclasses import replace
from typing import Any

from core.data.cells import Cells, parse_literal
from core.data.conversations import IMAGE_MARKER, TurnReader, is_transcript, split_off_prompt, transcript_turns
from core.data.problems import RowProblem
from core.data.rows import Turn, Turns
from core.data.schemas import LIST, RENAME_ADVICE, Layout
from core.recipe.rl_sections import MAX_RESPONSES

RESPONSE_KEYS = ("response", "text", "answer", "completion", "content")


def check_prompt_without_image(prompt: Turns, column: str | None) -> None:
    """Rejects a prompt that is empty or expects an image. Either would mean training on the responses alone."""
    if not any(turn.text.strip() for turn in prompt if turn.role != "system"):
        raise RowProblem(column, "the prompt is empty.")
    if any(turn.role == "user" and turn.text.startswith(IMAGE_MARKER) for turn in prompt):
        advice = "Set data.columns.image to the image column, or to null to train without images."
        raise RowProblem(column, f"the prompt begins with {IMAGE_MARKER}, and the row has no image. {advice}")


def read_prompt(layout: Layout, reader: TurnReader) -> Turns:
    cells = reader.cells
    assert layout.prompt is not None
    prompt = reader.turns(layout.prompt, "user")
    if layout.prompt == "instruction" and cells.is_given("input"):
        prompt = (Turn("user", ("\n".join(filter(None, [cells.text("instruction"), cells.text("input")])),)),)
    earlier: list[Turn] = []
    for exchange in cells.items("history") if cells.is_given("history") and cells.value("history") != "[]" else ():
        if not isinstance(exchange, list) or len(exchange) != 2:
            raise cells.problem("history", "pairs of a question and its answer", part=exchange)
        question, answer = (cells.text("history", each) for each in exchange)
        earlier += [Turn("user", (question,)), Turn("assistant", (answer,))]
    return (*earlier, *prompt)


def read_prompt_only(layout: Layout, reader: TurnReader) -> Turns:
    """Returns the turns that a policy is to answer. The responses are read only if the prompt is inside them."""
    prompt = read_prompt(layout, reader) if layout.prompt else ()
    if prompt and is_transcript(prompt) and prompt[0].text.rstrip().endswith("\n\nAssistant:"):
        return transcript_turns(prompt[0].text)[:-1]
    if prompt and not _holds_conversations(layout, reader.cells):
        if prompt[-1].role != "user":
            raise reader.cells.fault(layout.prompt or "", "the prompt does not end with a user turn.")
        return prompt
    conversations = read_responses(layout, reader)
    if all(map(is_transcript, conversations)):
        conversations = [transcript_turns(each[0].text) for each in conversations]
    if all(each[0].role == "assistant" for each in conversations):
        raise layout.missing_column("prompt", RENAME_ADVICE)
    is_alone = len(conversations) == 1 and not prompt
    prompt = conversations[0] if is_alone else extract_prompt(layout, reader.cells, prompt, conversations)[0]
    while prompt and prompt[-1].role != "user":
        prompt = prompt[:-1]
    if not prompt:
        raise reader.cells.fault(layout.schema.responses[0], "the conversation has no user turn.")
    return prompt


def _holds_conversations(layout: Layout, cells: Cells) -> bool:
    """Whether the row's first response is a list of several messages, which may repeat the prompt and go on."""
    if layout.schema.shape == "prompt":
        return False
    first = cells.text_or_messages(layout.schema.responses[0])
    if layout.schema.shape == "list":
        items = parse_literal(first)
        first = _response_in(items[0]) if isinstance(items, list) and items else None
    return (
        isinstance(first, list)
        and len(first) > 1
        and isinstance(first[0], dict)
        and bool(first[0].keys() & {"role", "from"})
    )


def read_generated(layout: Layout, cells: Cells) -> list[Turns]:
    """Returns the responses that `generate` added to a row."""
    assert layout.generated
    own = replace(cells, columns={"responses": layout.generated})
    return read_responses(replace(layout, schema=LIST), TurnReader(own))


def read_responses(layout: Layout, reader: TurnReader) -> list[Turns]:
    cells, schema = reader.cells, layout.schema
    name = schema.responses[0]
    if schema.shape == "conversation":
        return [reader.turns_in(name, cells.items(name), "assistant")]
    values = [(each, cells.text_or_messages(each)) for each in schema.responses]
    if schema.shape == "list":
        values = [(name, _response_in(item)) for item in cells.items(name)]
    if len(values) > MAX_RESPONSES:
        raise cells.fault(name, f"the row has {len(values):,} responses, and the limit is {MAX_RESPONSES:,}.")
    # Full conversations each repeat the prompt's images, so collect them only once.
    readers = [reader if index == 0 and not reader.inline_images else TurnReader(cells) for index in range(len(values))]
    responses = [
        each.turns_in(column, value, "assistant") for each, (column, value) in zip(readers, values, strict=True)
    ]
    if any(each.inline_images not in ([], reader.inline_images) for each in readers):
        raise cells.fault(name, "the conversations hold different images.")
    return responses


def _response_in(item: Any) -> Any:
    if isinstance(item, dict) and not item.keys() & {"role", "from"}:
        return next((item[key] for key in RESPONSE_KEYS if key in item), item)
    return item


def extract_prompt(layout: Layout, cells: Cells, given: Turns, conversations: list[Turns]) -> tuple[Turns, list[Turns]]:
    """Splits full conversations into their shared prompt and the responses.

    `given` is the prompt column, which may either repeat the start of the conversations or come before them.
    """
    name = layout.schema.responses[0]
    if given and (given[-1].role, given[-1].text) == (conversations[0][0].role, conversations[0][0].text):
        conversations = [given[:-1] + each for each in conversations]
    elif given and not any(turn.role == given[-1].role and turn.text == given[-1].text for turn in conversations[0]):
        if given[-1].role == "user" and given[-1].text:
            raise cells.fault(name, "the row's prompt is not in this conversation. Set data.columns.prompt=null.")
        conversations = [given + each if given[-1].text else each for each in conversations]
    if any(each[-1].role != "assistant" for each in conversations):
        raise cells.fault(name, "the conversation does not end with an assistant turn.")
    prompt, responses = split_off_prompt(conversations)
    if layout.schema.shape == "conversation" and layout.purpose == "sft":
        # Train on every assistant turn after the last turn that has an image.
        start = max((index for index, turn in enumerate(prompt) if None in turn.parts), default=0)
        start = next(index for index, turn in enumerate(conversations[0]) if index > start and turn.role == "assistant")
        prompt, responses = conversations[0][:start], [conversations[0][start:]]
    if not any(turn.role == "user" for turn in prompt):
        raise cells.fault(name, "the conversations share no prompt: they must begin with the same user turn.")
    return prompt, responses
