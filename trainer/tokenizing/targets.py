"""Builds the sequences that SFT and DPO train on. Each learned turn follows the tokens that `generate` gives it.

Reference: models > Chat templates > What a policy learns

SFT and DPO learn each answer after exactly the tokens that `generate` gives the model for that turn, through the token
that stops it. A run reports the rows from which the template drops text.

- If the template adds an empty reasoning block to the last answer, as Qwen3's does, the block is learned.
- If the generation prompt opens `<think>`, as DeepSeek-R1's does, the answer continues that block. An answer with no
  reasoning closes it at once.
- If the generation prompt switches reasoning off, and an answer has some, the row is broken. Switch reasoning on with
  `model.template_args`.
- Most reasoning models' templates write an earlier answer otherwise than it is generated. SFT then splits the
  conversation, and each part counts as a row. In DPO, a pair whose sides have several such answers is broken, unless
  the earlier ones have `"weight": 0`.
- If the tokenizer would merge the prompt's end with the answer's start, the prompt keeps its own tokens.
- If the template closes no turn, EOS is learned, or the next turn's marker if that is what stops the model, as in GLM.
  LLaVA's earlier answers have neither.
- If the template ignores `add_generation_prompt`, the prompt ends with what it writes before an answer, in the export
  too.
"""

import json
import re
from dataclasses import dataclass
from typing import NamedTuple

from core.rows.balancing import common_length
from core.rows.examples import Span
from core.rows.problems import RowProblem
from core.rows.sample import Turn, Turns
from trainer.encoding.chat import Chat, Sizes
from trainer.encoding.frame import ANSWER, CALL, PLACEHOLDER, REASONING_TAG, RESULT, USER, ReasoningBlock, shared_start
from trainer.encoding.template_checks import dropped_text, squeezed, without_reasoning

FIRST_BLOCK = re.compile(r"\s*<think>(.*?)(?:</think>\s*|$)", re.DOTALL)


class Sequence(NamedTuple):
    turns: Turns
    """The conversation up to the last turn that is learned here. The other sequences' turns are not marked learned."""
    tokens: list[int]
    targets: list[Span]
    text: str = ""
    """What a policy's tokens were made from."""


@dataclass(frozen=True)
class Targets:
    chat: Chat
    image_sizes: Sizes

    def sequences(self, prompt: Turns, response: Turns) -> list[Sequence]:
        """Returns one sequence, or more if the template writes an earlier turn otherwise than it would be generated."""
        if response[0].role == "text":
            tokens = self.chat.tokens(response)
            return [Sequence(response, tokens, [(1, len(tokens))])] if len(tokens) > 1 else []
        turns, found = (*prompt, *response), list[Sequence]()
        self.chat.check_tool_use(turns, self.image_sizes)
        for at in reversed(range(len(prompt), len(turns))):
            if turns[at].role == "assistant" and turns[at].is_learned:
                opened, rest = self._texts(turns[: at + 1])
                tokens, span = self._as_last_turn(turns[at], opened, rest)
                if found and (within := self._span_within(found[0].tokens, tokens, span)):
                    found[0].targets.insert(0, within)
                    continue
                if found:
                    history = tuple(turn._replace(is_learned=False) for turn in turns[: at + 1])
                    found[0] = found[0]._replace(turns=(*history, *found[0].turns[at + 1 :]))
                found.insert(0, Sequence(turns[: at + 1], tokens, [span], opened + rest))
        return found

    def dropped_text(self, prompt: Turns, sequence: Sequence) -> str | None:
        if sequence.turns[0].role == "text":
            return None

        def render(turns: Turns) -> str:
            return sequence.text if turns == sequence.turns else "".join(self._texts(turns))

        return next(dropped_text(prompt, sequence.turns[len(prompt) :], render, self.chat.tokenizer.escape), None)

    def _as_last_turn(self, turn: Turn, opened: str, rest: str) -> tuple[list[int], Span]:
        chat = self.chat
        rest += chat.tokenizer.eos if chat.ends_with_eos else ""
        prefix, tokens = chat.encode(opened), chat.encode(opened + rest)
        if tokens[: len(prefix)] != prefix:  # two tokens merged, which they cannot once the prompt has been given
            tokens = prefix + chat.tokenizer.encode_continuation(rest)
        start = max(1, len(prefix))
        if not (stops := [at for at in range(start, len(tokens)) if tokens[at] in chat.stop_tokens]):
            tokens, stops = [*tokens, self._stop_after(turn)], [len(tokens)]
        # Some templates go on to open another turn.
        end = stops[-1] + 1 if chat.tokenizer.decode(tokens[stops[-1] + 1 :]).strip() else len(tokens)
        return chat.within_embedding(tokens), (start, end)

    def _stop_after(self, turn: Turn) -> int:
        """For a template that closes no turn. In some, as in GLM's, the next turn's marker is what stops a policy."""
        frame, tokenizer = self.chat.frame, self.chat.tokenizer
        following = tokenizer.added_tokens_in(frame.before_question)[:1]
        if "tool_calls" in turn.details:
            following = tokenizer.added_tokens_in("".join(frame.gaps(USER, CALL, RESULT)[1:2]))
        for token in (*following, tokenizer.eos_id):
            if token is not None and token in self.chat.stop_tokens:
                return token
        raise RowProblem(
            None,
            "no token would stop the model: its template closes no turn, and it has no eos_token.",
            fault="no_stop_token",
        )

    def _span_within(self, tokens: list[int], own: list[int], span: Span) -> Span | None:
        """Finds a turn in a longer conversation's tokens, if it has the same prefix and text there, and also stops."""
        chat, (start, end) = self.chat, span
        if tokens[:start] != own[:start]:
            return None
        stop, own_stop = (
            next((at for at in range(start, len(each)) if each[at] in chat.stop_tokens), None) for each in (tokens, own)
        )
        if chat.ends_with_eos:  # LLaVA's history has no EOS, in generation either
            stop = common_length(tokens, own)
        said, wanted = (squeezed(chat.tokenizer.decode(each)) for each in (tokens[start:stop], own[start:own_stop]))
        if stop is None or own_stop is None or said != wanted:
            return None
        if chat.ends_with_eos:
            return start, stop
        return start, stop + 1 + common_length(tokens[stop + 1 :], own[own_stop + 1 : end])

    def _texts(self, turns: Turns) -> tuple[str, str]:
        """Returns the generation prompt of the last turn, and that turn as a policy would have to write it."""
        chat, before = self.chat, turns[:-1]
        opened = chat.render_escaped(before, self.image_sizes, opens_turn=True)
        turn, block = self._with_reasoning_in_place(turns[-1], opened), chat.frame.open_block(opened)
        whole = self._render(*before, turn)
        text = self._after_opening(turn, block) if block else turn.text
        tags, rest = REASONING_TAG.findall(text), whole[len(opened) :]
        if whole.startswith(opened):
            is_whole = REASONING_TAG.findall(rest) == tags and squeezed(chat.tokenizer.escape(text)) in squeezed(rest)
            # Gemma 4's template drops reasoning in its own markup, as others do with <think>.
            if is_whole or not (tags or block or chat.tokenizer.added_tokens_in(chat.tokenizer.escape(text))):
                return opened, rest

        head, has_place, closing = self._render(
            *before, without_reasoning(turn)._replace(parts=(PLACEHOLDER,))
        ).rpartition(PLACEHOLDER)
        if not (has_place and turn.text):  # what a template writes between a text and its calls is then left out
            head = self._render(*before, ANSWER).rpartition(PLACEHOLDER)[0]
            empty = self._render(*before, without_reasoning(turn)._replace(parts=("",)))
            closing = empty.removeprefix(shared_start(head, empty))
        if block:
            return opened, chat.tokenizer.escape(text) + closing
        if head.startswith(opened):
            lead = REASONING_TAG.split(head[len(opened) :])[0]
        else:
            lead = " " if head.endswith(" ") and not opened[-1:].isspace() else ""
            if (extra := opened.removeprefix(shared_start(head, opened))).strip():
                text = _without_opening(text, extra)
        return opened, lead + chat.tokenizer.escape(text) + closing

    def _render(self, *turns: Turn) -> str:
        # Mistral's templates write the system prompt only when they are to generate.
        return self.chat.render_escaped(turns, self.image_sizes, needs_system=False)

    def _with_reasoning_in_place(self, turn: Turn, opened: str) -> Turn:
        """Refuses reasoning where the prompt has switched it off. A template with channels takes it apart from text."""
        chat, found = self.chat, FIRST_BLOCK.match(turn.text)
        before, after = map(str.strip, chat.frame.around_reasoning)
        if opened.rstrip().endswith(("</think>", *([after] if after and not chat.has_channels else ()))):
            if _reasoning_of(turn) or (found[1].strip() if found else before and turn.text.startswith(before)):
                switches = sorted(name for name in chat.variables if re.fullmatch(r"(\w+_)?(think|reason)ing", name))
                raise RowProblem(
                    None,
                    "a response has reasoning, and the model's generation prompt switches reasoning off. Switch it on "
                    f"with model.template_args.{next(iter(switches), 'NAME')}, or the row's chat_template_kwargs.",
                    fault="reasoning_off",
                )
            return turn._replace(parts=(turn.text[found.end() :],)) if found else turn
        if found and chat.has_channels and not _reasoning_of(turn):
            details = json.loads(turn.details or "{}") | {"reasoning_content": found[1]}
            return turn._replace(parts=(turn.text[found.end() :],), details=json.dumps(details, ensure_ascii=False))
        return turn

    @staticmethod
    def _after_opening(turn: Turn, block: ReasoningBlock) -> str:
        """Returns a turn's text from within the block that the prompt has opened. With no reasoning, that is empty."""
        text, reasoning = turn.text, _reasoning_of(turn)
        if not reasoning and (text.lstrip().startswith(block.opening.rstrip()) or block.closing_tag in text):
            return _without_opening(text, block.opening)
        line = "\n" if block.opening.endswith("\n") else ""
        return f"{reasoning}{line}{block.closing_tag}{line}{line}{text}"


def _reasoning_of(turn: Turn) -> str:
    return str(json.loads(turn.details).get("reasoning_content", "")).strip() if turn.details else ""


def _without_opening(text: str, opening: str) -> str:
    if not text.lstrip().startswith(opening.strip()):
        return text
    return text.lstrip().removeprefix(opening.strip()).removeprefix(opening[len(opening.rstrip()) :])
