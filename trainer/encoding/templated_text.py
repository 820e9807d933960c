"""Recognizes text to which a chat template has already been applied, and reads such a prompt back into turns.

Reference: models > Chat templates > Text that is already templated

A prompt in the model's own format is read back into turns, and so is templated once. What follows its last header, such
as `<think>`, stays as the start of the answer. In RL, the scorers get the turns in their own templates. A prompt in
another model's format, or a templated response after a plain prompt, breaks its row. A `text` column may hold a whole
rendered conversation.
"""

import re
from dataclasses import dataclass
from functools import cached_property
from itertools import dropwhile, takewhile
from typing import NamedTuple

from core.rows.problems import RowProblem
from core.rows.sample import Turn, Turns, image_count
from trainer.encoding.frame import REASONING_TAG, Frame, shared_start
from trainer.encoding.tokenizer import ConversationTokenizer

PIECE = re.compile(r"<[^<>\s]*>|\[[^\[\]\s]*\]|\w+|\S")
ANY_START = re.compile(r"\s*(<s>\s*|<bos>)?(<[|｜]|<start_of_turn>|\[INST\]|\[gMASK\])")  # noqa: RUF001
ANY_END = re.compile(r"(>(assistant|model)|[|｜]assistant[|｜]>|\[/INST\])(<[^<>\s]+>|\s)*$", re.I)  # noqa: RUF001
"""How the prompts of most templates start and end."""
ADVICE = "Give the messages themselves, without the template's markers."


class Untemplated(NamedTuple):
    prompt: Turns
    prefill: str = ""
    """What follows the assistant's header, such as `<think>`. The response continues it."""


@dataclass(frozen=True)
class TemplatedText:
    frame: Frame
    tokenizer: ConversationTokenizer

    def is_conversation(self, text: str) -> bool:
        """Whether it begins as the template does and has an assistant's turn. Others only mention the markers."""
        return self._begins_turn(text) and bool(self._header.search(text))

    def prompt(self, turns: Turns) -> Untemplated | None:
        """Returns None for the usual prompt, which is not templated."""
        if not turns or turns[-1].role != "user" or any(turn.role in ("user", "assistant") for turn in turns[:-1]):
            return None
        text = turns[-1].text
        if not (found := self._turns_in(text)):
            if self._looks_templated(text):
                raise RowProblem(
                    None,
                    f"the prompt is already templated, in a form that this model cannot reuse. {ADVICE}",
                    fault="templated_otherwise",
                )
            return None
        whole = (*turns[:-1], *found.prompt)
        has_markers = any(self.tokenizer.has_marker(turn.text) for turn in found.prompt)
        if has_markers or image_count(turns) or sum(turn.role == "system" for turn in whole) > 1:
            raise RowProblem(
                None,
                f"the prompt is already templated, and its turns cannot be read back. {ADVICE}",
                fault="unreadable_turns",
            )
        return Untemplated(whole, found.prefill)

    def row(self, prompt: Turns, response: Turns) -> tuple[Turns, Turns]:
        """Only the prompt decides whether a row is templated, since a policy may have written the response."""
        if not (found := self.prompt(prompt)):
            return prompt, response
        first, *others = response
        text = self._without_closing(first.text[self._end_of(self._answer_opener, first.text) :])
        if self._before_question.search(text):
            raise RowProblem(
                None,
                f"the row is already templated, and its response has several turns. {ADVICE}",
                fault="templated_several_turns",
            )
        prefill, block = found.prefill, self.frame.open_block(found.prefill)
        if block and text.startswith(block.opening.rstrip()):  # `generate` writes it again
            prefill = prefill.removesuffix(block.opening)
        text = (prefill + text).removeprefix(" ")
        return found.prompt, (first._replace(parts=(text,)), *others)

    def check_response(self, response: Turns) -> None:
        """Refuses to train on a response that is a whole templated turn or conversation, after a plain prompt."""
        text = response[0].text
        has_header = self.is_conversation(text) or self._answer_opener.match(text)
        if response[0].role == "assistant" and has_header and self._without_closing(text) != text:
            raise RowProblem(
                None,
                f"a response is already templated, and the prompt is not. {ADVICE}",
                fault="templated_response_only",
            )

    def with_prefill(self, opened: str, prefill: str) -> str:
        """Puts `prefill` after the last assistant's header, in place of what the template opens the turn with."""
        headers = list(self._header.finditer(opened))
        return opened[: headers[-1].end() if headers else None] + prefill

    def without_generation_prompt(self, conversation: str) -> str:
        """Drops an assistant's header that follows the last answer."""
        last = [*self._header.finditer(conversation)][-1]
        is_left_over = last.end() == len(conversation) and self._header.search(conversation, 0, last.start())
        return conversation[: last.start()] if is_left_over else conversation

    def _looks_templated(self, text: str) -> bool:
        if not (ANY_START.match(text) or self.tokenizer.begins_with_marker(text)):
            return False
        ending, opened = text[-200:].rstrip(), self.frame.generation_prompt.strip()
        return bool(ANY_END.search(ending) or (opened and ending.endswith(opened)))

    def _turns_in(self, text: str) -> Untemplated | None:
        turns: list[Turn] = []
        at = self._end_of(self._bos, text)
        system = self._system_opener.match(text, at)
        if (opener := self._start.match(text, at)) and not (system and system.end() > opener.end()):
            at = opener.end()
        elif system and (end := self._after_system.search(text, system.end())):
            turns += [Turn("system", (said,))] if (said := text[system.end() : end.start()]).strip() else []
            at = end.end()
        elif opener := self._user_opener.match(text, at):
            at = opener.end()
        else:
            return None
        while header := self._header.search(text, at):
            turns.append(Turn("user", (text[at : header.start()],)))
            if not (following := self._before_question.search(text, header.end())):
                return self._ending(text, tuple(turns), text[header.end() :])
            lead = self.frame.before_earlier_answer.removeprefix(self._header_text)
            turns.append(Turn("assistant", (text[header.end() : following.start()].removeprefix(lead),)))
            at = following.end()
        # The user's turn may be closed, and the assistant's header left to the response.
        closer, rest = "".join(PIECE.findall(self._header_text)[:1]), text[at:].rstrip()
        if self.tokenizer.has_marker(closer) and rest.endswith(closer):
            return Untemplated((*turns, Turn("user", (rest.removesuffix(closer),))))
        return None

    def _ending(self, text: str, turns: Turns, prefill: str) -> Untemplated | None:
        if not REASONING_TAG.sub("", prefill).strip():
            return Untemplated(turns, prefill if prefill.strip() else "")
        if not self.tokenizer.begins_with_marker(text):
            return None  # the markers are ordinary words, so this may be a question about a transcript
        if self._without_closing(prefill) != prefill:
            raise RowProblem(
                None,
                f"the prompt is a templated conversation that ends with an answer. {ADVICE}",
                fault="templated_answer",
            )
        return None if self.tokenizer.has_marker(prefill) else Untemplated(turns, prefill)

    def _without_closing(self, text: str) -> str:
        for ending in (self.frame.closing + self.tokenizer.eos, self.frame.closing, self.tokenizer.eos):
            if ending.strip() and text.rstrip().endswith(ending.strip()):
                return text.rstrip().removesuffix(ending.strip()).removesuffix(ending[: -len(ending.lstrip())])
        return text

    def _begins_turn(self, text: str) -> bool:
        at = self._end_of(self._bos, text)
        has_opener = self._start.match(text, at) or self._user_opener.match(text, at)
        return bool(has_opener) or self.tokenizer.begins_with_marker(text[at : at + 100])

    @staticmethod
    def _end_of(pattern: re.Pattern[str], text: str) -> int:
        return found.end() if (found := pattern.match(text)) else 0

    @cached_property
    def _bos(self) -> re.Pattern[str]:
        return re.compile(rf"\s*(?:{re.escape(self.tokenizer.bos)})?\s*" if self._has_own_bos else r"\s*")

    @cached_property
    def _has_own_bos(self) -> bool:
        """SmolLM2's BOS is the marker that opens every turn."""
        return bool(self.tokenizer.bos) and self.tokenizer.bos not in self._header_text

    def _without_bos(self, gap: str) -> str:
        return gap.removeprefix(self.tokenizer.bos if self._has_own_bos else "").lstrip()

    @cached_property
    def _header_text(self) -> str:
        """What comes between a user's text and any answer."""
        frame = self.frame
        shared = shared_start(frame.before_answer, frame.before_earlier_answer, frame.generation_prompt)
        return re.sub(r"(<[^<>]*|</?think>\s*)+$", "", shared)

    @cached_property
    def _header(self) -> re.Pattern[str]:
        return _loosely(self._header_text)

    @cached_property
    def _answer_opener(self) -> re.Pattern[str]:
        """The header without the marker that closes the user's turn."""
        first = PIECE.search(self._header_text)
        return _loosely(self._header_text[first.end() :] if first and self.tokenizer.has_marker(first[0]) else "")

    @cached_property
    def _before_question(self) -> re.Pattern[str]:
        return _loosely(self.frame.before_question)

    @cached_property
    def _start(self) -> re.Pattern[str]:
        """What precedes the first user's turn, with any default system prompt."""
        return _loosely(self._without_bos(self.frame.start))

    @cached_property
    def _user_opener(self) -> re.Pattern[str]:
        frame = self.frame
        pairs = zip(*(PIECE.findall(each)[::-1] for each in (frame.start, frame.before_question)), strict=False)
        shared = [ours for ours, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)][::-1]
        closers = {*PIECE.findall(frame.closing), *PIECE.findall(frame.before_answer)[:1]}
        closers |= {self.tokenizer.bos} if self._has_own_bos else set()
        opener = " ".join(dropwhile(closers.__contains__, shared))
        return _loosely(opener + frame.start[len(frame.start.rstrip()) :])

    @cached_property
    def _system_opener(self) -> re.Pattern[str]:
        opener = self._without_bos(self.frame.around_system[0])
        return _loosely(opener) if opener else re.compile("")

    @cached_property
    def _after_system(self) -> re.Pattern[str]:
        return _loosely(self.frame.around_system[1])


def _loosely(gap: str) -> re.Pattern[str]:
    """Matches a gap whose spaces may have been changed, and takes no space that belongs to a message."""
    if not gap.strip():
        return re.compile("(?!)")
    before, _, after = map(re.escape, gap.partition(gap.strip()))
    return re.compile(f"(?:{before})?" + r"\s*".join(map(re.escape, PIECE.findall(gap))) + f"(?:{after})?")
