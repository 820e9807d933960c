"""Reads chat messages as turns, and splits transcripts and conversations into prompts and responses.

Reference: layouts > Conversations

A message has `role` and `content`, or `from` and `value`. Content is text, or a list of `text` and `image` parts.
Responses may be full conversations, in which case their common leading turns are the prompt. Messages that are stored
as a JSON string are read as messages, if the prompt or every response is stored so. A marker written in a response,
such as `</s>` or `<image>`, is tokenized as ordinary text.

SFT learns every assistant's turn, and no other turn.

- With `weight: 0`, `loss: false`, `train: false` or `masked: true`, an assistant's turn stays in the context, and is
  not learned. A weight other than 0 or 1 is refused, with the mapping that ignores it.
- `tool_calls` and `function_call`, the roles `tool`, `function_call` and `observation`, and a `tools` column go to the
  chat template as transformers defines them. Calls are learned, and results are not. A row is broken if the template
  would leave a call or a result out.
- `reasoning_content`, `reasoning`, `thinking`, and `<think>` in the text go to the chat template, and are learned where
  it writes them. Many templates drop them from earlier turns, which is reported.
"""

import json
import re
import reprlib
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from core.layouts.cells import Cells, is_serialized
from core.layouts.mapping import as_field, setting
from core.recipe.section import why_not_argument
from core.rows.problems import ColumnsProblem, Hint, RowProblem
from core.rows.sample import Role, Turn, Turns, image_count
from core.rows.values import as_yes_or_no, is_blank, parse_literal

# Reads one chat message as a turn: its text and images, its tool calls and reasoning, and whether it is learned.


ROLES: dict[str, Role] = {"system": "system", "developer": "system", "user": "user", "human": "user"}
ROLES |= dict.fromkeys(("assistant", "gpt", "bot", "model"), "assistant")
CALLS = ("function_call", "tool_call")
"""In ShareGPT and ms-swift, the roles of a message whose content is a tool call."""
TOOL_ROLES: dict[str, Role] = dict.fromkeys(("tool", "function", "observation", "ipython", "tool_response"), "tool")
TOOL_ROLES |= dict.fromkeys(CALLS, "assistant")
REASONING = ("reasoning_content", "reasoning", "thinking")
LEARNED_IF = dict.fromkeys(("weight", "loss", "loss_weight", "loss_scale", "loss_mask", "train", "training"), True)
LEARNED_IF |= {"trainable": True, "learn": True, "masked": False}
"""The keys that switch a turn's loss, each with the value at which it is learned."""
LOSS_KEYS_NOT_READ = ("mask", "train_detail", "training_detail")
MEDIA_KEYS = ("audio", "audios", "video", "videos", "image", "images")


@dataclass(slots=True)
class TurnReader:
    cells: Cells
    reads_loss_keys: bool = False
    """Only a policy's loss goes turn by turn."""
    has_image_column: bool = False
    has_filled_keys: bool = False
    inline_images: list[Any] = field(default_factory=list)
    """The images embedded in the messages read so far, in order."""

    def another(self) -> "TurnReader":
        return replace(self, inline_images=[])

    def turns(self, name: str, role: Role) -> Turns:
        """Reads a cell as turns. A plain-text cell becomes one turn with the given `role`."""
        return self.turns_in(name, self.cells.text_or_messages(name), role)

    def turns_in(self, name: str, value: Any, role: Role) -> Turns:
        if isinstance(value, list | dict):
            messages = value if isinstance(value, list) else [value]
            if not messages:
                raise self.cells.problem(name, "at least one message")
            groups: list[list[Turn]] = []
            for message in messages:
                turn = self._message(name, message)
                if not (groups and groups[-1][0].role == "assistant" and _role_of(message) in CALLS):
                    groups.append([])
                groups[-1].append(turn)
            return tuple(each[0] if len(each) == 1 else self._with_calls(name, each) for each in groups)
        text = self.cells.text(name, value)
        if self.cells.has_only_text and is_serialized(text) and text.lstrip().startswith("["):
            raise self.cells.broken(
                name, "this looks like a list of messages, but it is not valid JSON.", fault="not_json"
            )
        return (Turn(role, (text,)),)

    def _message(self, name: str, message: Any) -> Turn:
        cells = self.cells
        if isinstance(message, str):
            problem = f"expected one text or a list of messages, found a list with the text {reprlib.repr(message)}."
            raise ColumnsProblem(cells.column(name), problem, suspect="columns", fault="bad_messages")
        if not isinstance(message, dict):
            raise cells.problem(name, "a message with a role and content", part=message)
        given = _role_of(message)
        if (role := ROLES.get(given) or TOOL_ROLES.get(given)) is None:
            expected = "the role system, user, assistant or tool"
            raise cells.problem(name, expected, part=message.get("role") or message.get("from"))
        content = message["content"] if message.get("content") is not None else message.get("value")
        content = message.get("text") if content is None else content
        content = message.get("parts") if content is None else content
        if len(message) == 2 and content is not None and given in ROLES:
            return Turn(role, self._parts(name, content))

        for key in MEDIA_KEYS:
            if not is_blank(message.get(key)) and not (key.startswith("image") and self.has_image_column):
                advice = "Give images as parts of the content, or in an images column." if "image" in key else ""
                problem = f"a message has `{key}`, which is not read. {advice}".strip()
                raise cells.broken(name, problem, *self._ways_to_ignore(name, message, key), fault="unused_message_key")
        details: dict[str, Any] = {}
        if role == "tool":
            details = {key: cells.text(name, message[key]) for key in ("name", "tool_call_id") if message.get(key)}
            is_parts = isinstance(content, list) and all(isinstance(each, dict) and "type" in each for each in content)
            content = content if isinstance(content, str | None) or is_parts else self._json(name, content)
        elif role == "assistant":
            calls = content if given in CALLS else message.get("tool_calls") or message.get("function_call")
            if reasoning := next((message[key] for key in REASONING if not is_blank(message.get(key))), None):
                details["reasoning_content"] = cells.text(name, reasoning)
            if calls := parse_literal(calls):
                details["tool_calls"] = [
                    self._call(name, each) for each in (calls if isinstance(calls, list) else [calls])
                ]
                content = "" if content is None or given in CALLS else content
        is_learned = role != "assistant" or not self.reads_loss_keys or self._is_learned(name, message)
        return Turn(role, self._parts(name, content), self._json(name, details) if details else "", is_learned)

    def _with_calls(self, name: str, turns: list[Turn]) -> Turn:
        """Joins the messages that hold only a call to the assistant's message before them, since they are one turn."""
        if len({turn.is_learned for turn in turns}) > 1:
            raise self.cells.broken(
                name,
                "a message and its tool calls are one turn, and only a part of it is learned.",
                fault="partly_learned",
            )
        details = [json.loads(turn.details or "{}") for turn in turns]
        calls = [call for each in details for call in each.get("tool_calls", ())]
        return turns[0]._replace(details=self._json(name, details[0] | {"tool_calls": calls}))

    def _call(self, name: str, call: Any) -> dict[str, Any]:
        """Returns a tool call as transformers' templates take it, with its arguments as an object."""
        function = call.get("function") or call if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise self.cells.problem(name, "a tool call with a name and arguments", part=call)
        arguments: Any = next((function[key] for key in ("arguments", "parameters", "args") if function.get(key)), {})
        arguments = _without_nulls(arguments) if self.has_filled_keys else arguments
        with suppress(TypeError, ValueError, RecursionError):
            arguments = json.loads(arguments)
        named = {"id": call["id"]} if call.get("id") else {}
        return named | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}

    def _json(self, name: str, value: Any) -> str:
        try:
            return self.cells.text(name, json.dumps(value, ensure_ascii=False))
        except (TypeError, ValueError, RecursionError) as error:
            raise self.cells.problem(name, "JSON", part=value) from error

    def tools(self) -> Turn | None:
        """Returns the tools on offer, if the cell is a list of their definitions."""
        found = self.cells.value("tools")
        found = parse_literal(_without_nulls(found) if self.has_filled_keys else found)
        tools = list(map(parse_literal, found)) if isinstance(found, list) else [found]
        if not tools or not all(isinstance(each, dict) and each.keys() & {"name", "function"} for each in tools):
            return None
        wrapped = [each if "function" in each else {"type": "function", "function": each} for each in tools]
        return Turn("tools", (self._json("tools", wrapped),))

    def arguments(self) -> Turn | None:
        """Returns the row's arguments for the chat template. A null, which a table gives a missing key, sets none."""
        name = "chat_template_kwargs"
        if not isinstance(found := parse_literal(self.cells.value(name)), dict):
            raise self.cells.problem(name, 'an object, such as {"enable_thinking": false}')
        given = {str(key): value for key, value in found.items() if value is not None}
        if problem := next(filter(None, map(why_not_argument, given)), None):
            raise self.cells.broken(name, f"{problem}. Remove it from the row.", fault="bad_template_args")
        return Turn("arguments", (self._json(name, dict(sorted(given.items()))),)) if given else None

    def _is_learned(self, name: str, message: dict[str, Any]) -> bool:
        if key := next((each for each in LOSS_KEYS_NOT_READ if not is_blank(message.get(each))), None):
            problem = f'a message has `{key}`, which is not read. Give a turn "weight": 0 to keep it out of the loss.'
            raise self.cells.broken(
                name, problem, *self._ways_to_ignore(name, message, key), fault="unused_message_key"
            )
        flags = {key: as_yes_or_no(message[key]) for key in LEARNED_IF if not is_blank(message.get(key))}
        flags |= {"label": message["label"]} if isinstance(message.get("label"), bool) else {}
        if key := next((each for each, flag in flags.items() if flag is None), None):
            problem = f"a turn's `{key}` is {reprlib.repr(message[key])}, and only 0 and 1 can be honoured."
            raise self.cells.broken(
                name, problem, *self._ways_to_ignore(name, message, key), fault="unused_message_key"
            )
        return all(flag == LEARNED_IF.get(key, True) for key, flag in flags.items())

    def _ways_to_ignore(self, name: str, message: dict[str, Any], key: str) -> list[Hint]:
        source, messages = self.cells.fields[name], parse_literal(self.cells.value(name))
        if not (source.is_column and isinstance(messages, list) and message in messages):
            return []
        blanked = f"{as_field(source.columns[0])}[*].merge(@, {{{key}: null}})"
        return [Hint(f"To ignore the messages' key {key}", setting(f"columns.{name}", blanked))]

    def _parts(self, name: str, content: Any) -> tuple[str | None, ...]:
        return drop_empty_text(
            [self._part(name, each) for each in (content if isinstance(content, list) else [content])]
        )

    def _part(self, name: str, part: Any) -> str | None:
        if not isinstance(part, dict):
            return self.cells.text(name, part)
        kind, others = part.get("type"), ("value", "content")
        if kind is None and [key for key, each in part.items() if each is not None] == ["text"]:  # Gemini's
            kind = "text"
        if kind is None and (image := _gemini_image(part)):
            kind, part = "image", {"image": image}
        if isinstance(kind, str):
            kind = kind.removeprefix("input_").removeprefix("output_")
        if kind == "text":
            text = next((part[key] for key in ("text", *others) if part.get(key) is not None), None)
            if text is None:
                raise self.cells.problem(name, "a text part with the key `text`", part=part)
            if self.reads_loss_keys and not self._is_learned(name, part):
                advice = "Move the key to the message, or remove it to learn the whole turn."
                raise self.cells.broken(
                    name, f"only a whole turn can be kept out of the loss, not a part. {advice}", fault="partly_learned"
                )
            return self.cells.text(name, text)
        if kind not in ("image", "image_url"):
            raise self.cells.problem(name, "a part of the type text or image", part=part.get("type", part))
        if image := next((part[key] for key in ("image", "image_url", "url", "path", *others) if part.get(key)), None):
            self.inline_images.append(image.get("url", image) if isinstance(image, dict) else image)
        return None


def _gemini_image(part: dict[str, Any]) -> Any:
    """Returns the path or the data URL of a part that is an image. Gemini takes both `fileData` and `file_data`."""
    media = next((part[key] for key in ("fileData", "file_data", "inlineData", "inline_data") if part.get(key)), None)
    given = {key.replace("_", "").lower(): each for key, each in media.items()} if isinstance(media, dict) else {}
    if not str(given.get("mimetype")).startswith("image/"):
        return None
    return f"data:{given['mimetype']};base64,{given['data']}" if given.get("data") else given.get("fileuri")


def is_answer(message: Any) -> bool:
    return isinstance(message, dict) and (ROLES | TOOL_ROLES).get(_role_of(message)) == "assistant"


def _role_of(message: dict[str, Any]) -> str:
    return str(message.get("role") or message.get("from")).strip().lower()


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def drop_empty_text(parts: list[str | None]) -> tuple[str | None, ...]:
    """Drops empty strings, so that equivalent messages compare equal. A message with no text keeps one."""
    kept = tuple(part for part in parts if part != "")
    return kept if any(kept) else (*kept, "")


# Splits transcripts and conversations into turns, prompts and responses, and finds the places of images.


IMAGE_MARKER = "<image>"
TRANSCRIPT_START = re.compile(r"\s*Human:")
TRANSCRIPT_MARKERS: dict[Role, str] = {"user": "\n\nHuman:", "assistant": "\n\nAssistant:"}


def is_transcript(turns: Turns) -> bool:
    text = turns[0].text
    return len(turns) == 1 and bool(TRANSCRIPT_START.match(text)) and TRANSCRIPT_MARKERS["assistant"] in text


def transcript_turns(text: str) -> Turns:
    """Splits an hh-rlhf transcript into alternating turns. A repeated marker of the current speaker stays as text."""
    turns = []
    role: Role = "user"
    rest, marker = text.partition("Human:")[2], "Human:"
    while marker:
        other: Role = "assistant" if role == "user" else "user"
        said, marker, rest = rest.partition(TRANSCRIPT_MARKERS[other])
        turns.append(Turn(role, (said.removeprefix(" "),)))
        role = other
    return tuple(turns)


def split_off_prompt(conversations: list[Turns]) -> tuple[Turns, list[Turns]]:
    """Returns the leading turns that all conversations share, and the rest of each. Each keeps its last turn."""
    shared = 0
    while all(len(each) > shared + 1 and each[shared] == conversations[0][shared] for each in conversations):
        shared += 1
    return conversations[0][:shared], [each[shared:] for each in conversations]


def place_images(prompt: Turns, count: int, column: str | None) -> Turns:
    """Returns the prompt with a slot for each of its `count` images.

    It uses the messages' image parts, or else the `<image>` markers, or else the start of the first user turn.
    """
    slots = image_count(prompt)
    if count and not slots:
        prompt = tuple(
            Turn(turn.role, _split_at_markers(turn.text)) if turn.role == "user" else turn for turn in prompt
        )
        slots = image_count(prompt)
    if count and not slots:
        first = next((index for index, turn in enumerate(prompt) if turn.role == "user"), None)
        if first is None:
            raise RowProblem(column, "an image needs a prompt to go with.", fault="image_without_prompt")
        return (*prompt[:first], Turn("user", (*[None] * count, *prompt[first].parts)), *prompt[first + 1 :])
    if slots != count:
        raise RowProblem(
            column,
            f"the row has {count} images, but its prompt has placeholders for {slots}.",
            fault="image_placeholders",
        )
    return prompt


def place_all_images(
    prompt: Turns, responses: list[Turns], count: int, column: str | None
) -> tuple[Turns, list[Turns]]:
    """Like `place_images`, for a row whose one response may go on to user turns with images of their own."""
    if len(responses) == 1 and has_late_images(prompt, responses, count):
        whole = place_images((*prompt, *responses[0]), count, column)
        return whole[: len(prompt)], [whole[len(prompt) :]]
    return place_images(prompt, count, column), responses


def has_late_images(prompt: Turns, responses: list[Turns], count: int) -> bool:
    """Whether one of the row's `count` images comes after the prompt."""
    if any(map(image_count, responses)):
        return True
    return bool(count) and not image_count(prompt) and _markers(prompt) != count and any(map(_markers, responses))


def _markers(turns: Turns) -> int:
    return sum(turn.text.count(IMAGE_MARKER) for turn in turns if turn.role == "user")


def _split_at_markers(text: str) -> tuple[str | None, ...]:
    """Splits text at `<image>` markers, and strips the space around them, because the chat template adds its own."""
    first, *others = text.split(IMAGE_MARKER)
    return (
        drop_empty_text([first.rstrip(), *(part for other in others for part in (None, other.strip()))])
        if others
        else (text,)
    )
