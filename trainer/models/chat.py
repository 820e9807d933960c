"""Turns a conversation into tokens, and finds the tokens that a policy learns to predict."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from jinja2 import TemplateError

from core.base.errors import BadInput
from core.data.examples import Span
from core.data.prefixes import common_length
from core.data.problems import RowProblem
from core.data.rows import Turn, Turns, exchange
from trainer.models.template_checks import (
    check_tool_use,
    dropped_text,
    has_tool_use,
    hidden_turns,
    render_verbatim,
    without_reasoning,
)
from trainer.models.tokenizer import ConversationTokenizer

Sizes = Sequence[tuple[int, int]]
"""Each image's width and height."""
PLACEHOLDER = "\ufdd1"


@dataclass(frozen=True)
class Chat:
    tokenizer: ConversationTokenizer
    render: Callable[[Turns, Sizes], str]
    """Applies the chat template. The text includes the special tokens."""
    embedding_rows: int
    image_token_id: int | None = None
    template_writes_bos: bool = True
    """If it does not, BOS is prepended as a token. As text, it would change how the first word is split."""
    ends_with_eos: bool = False
    """Whether EOS is appended to the template's text, because the template has no end-of-turn token."""
    date: str | None = None
    """What the template writes as today's date, if it writes one."""
    render_prompt: Callable[[Turns, Sizes], str] | None = None
    """Like `render`, but opens the assistant's turn, as for generating. An encoder has none."""
    segment_separator: int | None = None
    """For an encoder that tells a pair's two texts apart: the token that ends the first."""

    def tokens(self, turns: Turns, image_sizes: Sizes = ()) -> list[int]:
        self._check_tool_use(turns, image_sizes)
        return self._within_embedding(self._tokens(turns, image_sizes))

    def prompt_tokens(self, turns: Turns, image_sizes: Sizes = ()) -> list[int]:
        """Returns the tokens that a policy continues: the turns, and the opening of the assistant's."""
        self._check_tool_use(turns, image_sizes)
        return self._within_embedding(self._encode(self._open_turn(turns, image_sizes)))

    def scored_tokens(self, prompt: Turns, response: Turns, image_sizes: Sizes = ()) -> list[int]:
        """Returns the tokens that a scorer reads. They hold the response's text, whatever the template would drop."""
        if response[0].role in ("text", "templated"):
            return self.tokens((*prompt, *response), image_sizes)
        self._check_tool_use((*prompt, *response), image_sizes)
        return self._within_embedding(self._encode_closed(self._render_scored(prompt, response, image_sizes)))

    def _render_scored(self, prompt: Turns, response: Turns, image_sizes: Sizes) -> str:
        render, escape = partial(self._render_escaped, image_sizes=image_sizes), self.tokenizer.escape
        rendered = render(turns := (*prompt, *response))
        hidden = hidden_turns(turns, len(prompt), rendered, render, escape)
        return render_verbatim(turns, hidden, render, escape) if hidden else rendered

    def dropped_text(self, prompt: Turns, response: Turns, image_sizes: Sizes, is_scored: bool) -> str | None:
        """Describes the first thing to be trained on that the template leaves out, if there is one."""
        if response[0].role == "text":
            return None

        def render(turns: Turns) -> str:
            if is_scored:
                return self._render_scored(turns[: -len(response)], turns[-len(response) :], image_sizes)
            return self._render_escaped(turns, image_sizes)

        return next(dropped_text(prompt, response, render, self.tokenizer.escape), None)

    def _check_tool_use(self, turns: Turns, image_sizes: Sizes) -> None:
        if has_tool_use(turns):
            check_tool_use(turns, partial(self._render_escaped, image_sizes=image_sizes))

    def response_text(self, tokens: list[int], is_cut_off: bool) -> str:
        """Decodes a response without its special tokens, and without the spaces that the template writes around it."""
        text = self.tokenizer.decode(tokens if is_cut_off else tokens[:-1], skips_special=True)
        before, after = self._spaces
        return text.removeprefix(before).removesuffix("" if is_cut_off else after)

    def _open_turn(self, turns: Turns, image_sizes: Sizes) -> str:
        opened = self._render_escaped(turns, image_sizes, self.render_prompt)
        if opened != self._render_escaped(turns, image_sizes):
            return opened
        # The template ignores add_generation_prompt, so take what it writes before a response.
        answered = self._render_escaped((*turns, Turn("assistant", (PLACEHOLDER,))), image_sizes)
        return answered.rpartition(PLACEHOLDER)[0].rstrip(" ")

    @cached_property
    def _spaces(self) -> tuple[str, str]:
        between, closing = self.frame
        has_gap = between.endswith(" ") and not self._open_turn(exchange("a", "b")[:1], ()).endswith(" ")
        return " " * has_gap, closing.removesuffix(closing.lstrip())

    def _within_embedding(self, tokens: list[int]) -> list[int]:
        if (largest := max(tokens, default=0)) >= self.embedding_rows:
            problem = (
                f"the token {self.tokenizer.decode([largest])} has the id {largest:,}, and the model's embedding has "
                f"only {self.embedding_rows:,} rows for the tokenizer's {self.tokenizer.size:,} tokens."
            )
            if largest in self._tokens(exchange("a", "b"), ()):  # then the template puts it in every row
                raise BadInput(problem, "Resize the embedding, or use the model's own tokenizer.")
            raise RowProblem(None, problem)
        return tokens

    def _tokens(self, turns: Turns, image_sizes: Sizes) -> list[int]:
        tokenizer, first = self.tokenizer, turns[0]
        if first.role == "text":
            return [*tokenizer.first_tokens, *tokenizer.encode(tokenizer.escape(first.text) + tokenizer.eos)]
        if first.role == "templated":
            return self._templated_tokens(first.text)
        return self._encode_closed(self._render_escaped(turns, image_sizes))

    def _encode_closed(self, rendered: str) -> list[int]:
        return self._encode(rendered + (self.tokenizer.eos if self.ends_with_eos else ""))

    def targets(self, prompt: Turns, response: Turns, image_sizes: Sizes, tokens: list[int]) -> list[Span]:
        """Returns the spans of `tokens` that hold the response's assistant turns, each with its closing tokens."""
        if response[0].role == "text":
            return [(1, len(tokens))] if len(tokens) > 1 else []
        spans, has_details = [], any(turn.details for turn in (*prompt, *response))
        for index, turn in enumerate(response):
            if turn.role == "assistant" and turn.is_learned and has_details:
                spans.append(self._span_among_tools((*prompt, *response), len(prompt) + index, image_sizes, tokens))
            elif turn.role == "assistant" and turn.is_learned:
                before, after = (*prompt, *response[:index]), response[index + 1 :]
                if after:
                    start, end = self._earlier_turn(before, turn, after, image_sizes, tokens)
                else:
                    start, end = self._start_of_turn(before, image_sizes, tokens), len(tokens)
                spans += [(max(1, start), end)] if max(1, start) < end else []
        return spans

    def _span_among_tools(self, turns: Turns, at: int, image_sizes: Sizes, tokens: list[int]) -> Span:
        """Finds an assistant turn in a conversation with tool calls or reasoning, which may close in another way."""
        whole, after = self._render_escaped(turns, image_sizes), turns[at + 1 :]
        # Many templates drop a turn's reasoning once the conversation has gone on.
        for *earlier, turn in (turns[: at + 1], tuple(map(without_reasoning, turns[: at + 1]))):
            if whole.startswith(through := self._render_escaped((*earlier, turn), image_sizes)):
                start = self._start_of_turn(tuple(earlier), image_sizes, tokens)
                return max(1, start), common_length(tokens, self._encode(through)) if after else len(tokens)
        # The template writes a turn in one way when it is the last, and in another when more follow.
        marked = self._render_escaped((*turns[:at], Turn("assistant", (PLACEHOLDER,)), *after), image_sizes)
        if not whole.endswith(marked.partition(PLACEHOLDER)[2]):
            raise RowProblem(None, "the model's chat template does not show where an assistant's turn ends.")
        start, end = self._earlier_turn(turns[:at], turns[at], after, image_sizes, tokens)
        is_closed = self.tokenizer.added_tokens_in(self.tokenizer.decode(tokens[max(start, end - 4) : end]))
        return start, end + bool(
            not is_closed and self.tokenizer.added_tokens_in(self.tokenizer.decode(tokens[end : end + 1]))
        )

    def _start_of_turn(self, before: Turns, image_sizes: Sizes, tokens: list[int]) -> int:
        """Returns where generation would start. What the template writes after that must be learned too."""
        opening = self._render_escaped((*before, Turn("assistant", (PLACEHOLDER,))), image_sizes)
        # A space before the first word belongs to that word's token.
        start = common_length(tokens, self._encode(opening.rpartition(PLACEHOLDER)[0].rstrip(" ")))
        if not before:
            return start
        prompt = self._render_escaped(before, image_sizes, self.render_prompt)
        opens_turn = opening.startswith(prompt) and len(prompt) > len(self._render_escaped(before, image_sizes))
        return min(start, common_length(tokens, self._encode(prompt.rstrip(" ")))) if opens_turn else start

    def _earlier_turn(self, before: Turns, turn: Turn, after: Turns, image_sizes: Sizes, tokens: list[int]) -> Span:
        """Finds an assistant turn, with its closing tokens, by replacing it within the whole conversation."""
        marked = self._render_escaped((*before, Turn("assistant", (PLACEHOLDER,)), *after), image_sizes)
        opening, _, rest = marked.partition(PLACEHOLDER)
        closing = os.path.commonprefix([rest, self.frame[1]])  # noqa: RUF071 - they are texts, not paths
        through = self._render_escaped((*before, turn, *after), image_sizes).removesuffix(rest) + closing
        start, end = (common_length(tokens, self._encode(text)) for text in (opening.rstrip(" "), through))
        return start, end

    @property
    def turn_end(self) -> int | None:
        """The token with which the template closes an assistant's turn, if it has one."""
        return next(iter(self.tokenizer.added_tokens_in(self.frame[1])), None)

    @cached_property
    def frame(self) -> tuple[str, str]:
        """The text that the template writes between a prompt and its response, and the text after the response."""
        _, between, after = self.render(exchange(PLACEHOLDER, PLACEHOLDER), ()).rsplit(PLACEHOLDER, 2)
        return between, after + (self.tokenizer.eos if self.ends_with_eos else "")

    def _templated_tokens(self, text: str) -> list[int]:
        """Tokenizes text that a caller has already templated.

        The score is read at the template's last token, so any missing part of the closing text is added.
        """
        closing, eos = self.frame[1], self.tokenizer.eos
        # Some callers leave a batch's padding in the text, or strip the space that follows a turn.
        pad, before_eos = self.tokenizer.pad, closing.partition(eos)[0] if eos and eos in closing else closing.rstrip()
        marks = [each for each in (closing, pad, eos) if each.strip()]
        end, start = len(text), 0
        while mark := next((each for each in marks if text.endswith(each, 0, end)), ""):
            end -= len(mark)
        while pad and pad != self.tokenizer.bos and text.startswith(pad, start):
            start += len(pad)
        is_closed = text.startswith(closing, end)
        text = (text[start:end] if is_closed else text[start:end].removesuffix(before_eos)) + closing
        bos = self.tokenizer.bos if self.tokenizer.first_tokens and not self.template_writes_bos else ""
        tokens = self._encode(text.removeprefix(bos))
        if self.image_token_id in tokens:
            raise RowProblem(None, "templated text cannot hold an image. Send the row to /v1/score.")
        return tokens

    def _encode(self, rendered: str) -> list[int]:
        return [*(() if self.template_writes_bos else self.tokenizer.first_tokens), *self.tokenizer.encode(rendered)]

    def _render_escaped(
        self, turns: Turns, image_sizes: Sizes, render: Callable[[Turns, Sizes], str] | None = None
    ) -> str:
        escape = self.tokenizer.escape
        turns = tuple(
            Turn(turn.role, tuple(part and escape(part) for part in turn.parts), turn.details and escape(turn.details))
            for turn in turns
        )
        try:
            text = (render or self.render)(turns, image_sizes)
        except (TemplateError, TypeError) as error:  # a template may expect other keys in a tool or a call
            raise RowProblem(None, f"the model's chat template rejects this conversation: {error}") from error
        if any(turn.role == "system" and turn.text.strip() not in text for turn in turns):
            raise RowProblem(None, "the model's chat template would leave its system prompt out.")
        return text


class PairChat(Chat):
    """An encoder's input: the prompt and the response as a pair of texts, the way cross-encoders are trained."""

    def scored_tokens(self, prompt: Turns, response: Turns, image_sizes: Sizes = ()) -> list[int]:
        return self.tokens((*prompt, *response), image_sizes)

    def dropped_text(self, prompt: Turns, response: Turns, image_sizes: Sizes, is_scored: bool) -> str | None:
        return "the reasoning" if any(turn.details for turn in response) else None

    def _tokens(self, turns: Turns, image_sizes: Sizes) -> list[int]:
        *prompt, response = turns
        if response.role == "templated":
            raise RowProblem(None, "this encoder has no chat template. Send the prompt and the response separately.")
        if len(prompt) > 1:
            history = "\n\n".join(f"{turn.role.capitalize()}: {turn.text}" for turn in prompt)
            return self.tokenizer.encode_whole(history, response.text)
        return self.tokenizer.encode_whole(*(turn.text for turn in turns))
