"""Parses prompts and responses into turns, from plain text, lists of messages, or hh-rlhf transcripts."""

import re
from dataclasses import dataclass, field
from typing import Any

from core.data.cells import SERIALIZED_MESSAGES, Cells
from core.data.problems import RowProblem
from core.data.rows import Role, Turn, Turns

IMAGE_MARKER = "<image>"
ROLES: dict[str, Role] = {"system": "system", "developer": "system", "user": "user", "human": "user"}
ROLES |= dict.fromkeys(("assistant", "gpt", "bot", "model"), "assistant")
TRANSCRIPT_START = re.compile(r"\s*Human:")
TRANSCRIPT_MARKERS: dict[Role, str] = {"user": "\n\nHuman:", "assistant": "\n\nAssistant:"}


@dataclass
class TurnReader:
    cells: Cells
    inline_images: list[Any] = field(default_factory=list)
    """The images embedded in the messages read so far, in order."""

    def turns(self, name: str, role: Role) -> Turns:
        """Reads a cell as turns. A plain-text cell becomes one turn with the given `role`."""
        return self.turns_in(name, self.cells.text_or_messages(name), role)

    def turns_in(self, name: str, value: Any, role: Role) -> Turns:
        if isinstance(value, list | dict):
            messages = value if isinstance(value, list) else [value]
            if not messages:
                raise self.cells.problem(name, "at least one message")
            return tuple(self._message(name, message) for message in messages)
        text = self.cells.text(name, value)
        if self.cells.has_only_text and SERIALIZED_MESSAGES.match(text) and text.lstrip().startswith("["):
            raise self.cells.fault(name, "this looks like a list of messages, but it is not valid JSON.")
        return (Turn(role, (text,)),)

    def _message(self, name: str, message: Any) -> Turn:
        if not isinstance(message, dict):
            raise self.cells.problem(name, "a message with a role and content", part=message)
        role = message.get("role") or message.get("from")
        if str(role).lower() not in ROLES:
            raise self.cells.problem(name, "the role system, user or assistant", part=role)
        if message.get("tool_calls"):
            raise self.cells.fault(
                name, "a message has tool_calls, which are unsupported. Write them into its content."
            )
        content = message["content"] if message.get("content") is not None else message.get("value")
        parts = [self._part(name, part) for part in (content if isinstance(content, list) else [content])]
        return Turn(ROLES[str(role).lower()], _drop_empty_text(parts))

    def _part(self, name: str, part: Any) -> str | None:
        if not isinstance(part, dict):
            return self.cells.text(name, part)
        if part.get("type") == "text":
            return self.cells.text(name, part.get("text"))
        if part.get("type") not in ("image", "image_url"):
            raise self.cells.problem(name, "a part of the type text or image", part=part.get("type"))
        if image := next((part[key] for key in ("image", "image_url", "url", "path") if part.get(key)), None):
            self.inline_images.append(image.get("url", image) if isinstance(image, dict) else image)
        return None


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
    slots = sum(turn.parts.count(None) for turn in prompt)
    if count and not slots:
        prompt = tuple(
            Turn(turn.role, _split_at_markers(turn.text)) if turn.role == "user" else turn for turn in prompt
        )
        slots = sum(turn.parts.count(None) for turn in prompt)
    if count and not slots:
        first = next((index for index, turn in enumerate(prompt) if turn.role == "user"), None)
        if first is None:
            raise RowProblem(column, "an image needs a prompt to go with.")
        return (*prompt[:first], Turn("user", (*[None] * count, *prompt[first].parts)), *prompt[first + 1 :])
    if slots != count:
        raise RowProblem(column, f"the row has {count} images, but its prompt has placeholders for {slots}.")
    return prompt


def _split_at_markers(text: str) -> tuple[str | None, ...]:
    """Splits text at `<image>` markers, and strips the space around them, because the chat template adds its own."""
    first, *others = text.split(IMAGE_MARKER)
    return (
        _drop_empty_text([first.rstrip(), *(part for other in others for part in (None, other.strip()))])
        if others
        else (text,)
    )


def _drop_empty_text(parts: list[str | None]) -> tuple[str | None, ...]:
    """Drops empty strings, so that equivalent messages compare equal. A message with no text keeps one."""
    kept = tuple(part for part in parts if part != "")
    return kept if any(kept) else (*kept, "")
