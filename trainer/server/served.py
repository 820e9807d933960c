"""What the server needs of a signal besides its scores, and how scorers provide it.

Reference: server > Rows that are too long

The limit is the model's context length, or `data.max_length` if that is lower. By default, a row over it gets the whole
request a 422.

`--too-long truncate` cuts off the end of the response, as in training. The prompt, its images and the closing tokens
are kept. If not even one character of the response fits, the request gets a 422. Each model reads as much as it can,
and the terminal and `/health` count the cuts. Nothing after the cut is scored, and a policy can learn to exploit that.

In a `query`, the response starts after the matching entry of `prompts`, or else after the last assistant header. A
query with neither is treated as all response.

A huge text is counted 65,536 characters at a time, and is refused or cut as soon as it is sure to be too long. A text
over 4,000,000 characters is refused under either rule.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch

from core.rows.balancing import packed_length
from core.rows.problems import RowProblem
from core.rows.sample import Sample, Turn, Turns
from trainer.encoding.chat import cut, truncated
from trainer.encoding.tokenizer import WINDOW_CHARACTERS
from trainer.models.row_scorer import RowScorer, Tokenized
from trainer.server.admission import Refused
from trainer.signals.scorers import Pixels, Scorers, TokenizedRow
from trainer.signals.signal import LoadImage, Signal


@dataclass(frozen=True)
class RowPart:
    """Those of a row's responses that go into one micro-batch."""

    prepared: Any
    """What the signal is given to score."""
    responses: Sequence[int]
    tokens: int


@dataclass(frozen=True)
class FittedRow:
    parts: list[RowPart]
    is_truncated: list[bool]
    pixel_bytes: int


class ServedSignal(Signal[Any], Protocol):
    max_length: int
    takes_images: bool
    before_answer: str
    """What comes between a prompt and its response, in text that a client has put through the chat template."""

    def fit(self, sample: Sample, places: Sequence[str], load: LoadImage, truncates: bool) -> FittedRow:
        """Prepares a row in parts. A response that cannot be scored is refused, and named by its place."""


class ServedScorers(Scorers, ServedSignal):
    def __init__(self, members: Iterable[tuple[str, RowScorer]], device: torch.device) -> None:
        super().__init__(members, device)
        scorers = list(self._members.values())
        for each in scorers:
            each.pretrained.chat.tokenizer.limit = each.max_length
        self.max_length = min(each.max_length for each in scorers)
        self.takes_images = all(each.pretrained.is_multimodal for each in scorers)
        self.before_answer = scorers[0].pretrained.chat.frame.before_answer

    def fit(self, sample: Sample, places: Sequence[str], load: LoadImage, truncates: bool) -> FittedRow:
        """Each member truncates by its own tokens. The parts are those that `score` would make for the first."""
        pixels, tokenized, is_cut = self._lazy_pixels(sample, load), dict[str, Tokenized](), []
        for name, member in self._members.items():
            tokenized[name], flags = _tokenize_to_fit(member, sample, places, pixels[name], truncates)
            is_cut.append(flags)
        first, parts = self.names[0], []
        shares_prefix = self._members[first].pretrained.computation.shares_prefix
        for responses in self._members[first].parts(tokenized[first].sequences):
            own = {
                name: replace(each, sequences={at: each.sequences[at] for at in responses})
                for name, each in tokenized.items()
            }
            tokens = packed_length(list(own[first].sequences.values()), shares_prefix)
            parts.append(RowPart(TokenizedRow(sample, pixels, own), responses, tokens))
        pixel_bytes = sum(image.values.nbytes for image in tokenized[first].pixels)
        return FittedRow(parts, [any(flags) for flags in zip(*is_cut, strict=True)], pixel_bytes)


def _tokenize_to_fit(
    member: RowScorer, sample: Sample, places: Sequence[str], pixels: Pixels, truncates: bool
) -> tuple[Tokenized, list[bool]]:
    """Returns the row, and whether each response was truncated."""
    row = member.tokenize(sample, pixels)
    is_cut = [tokens > member.max_length for tokens in row.unscored.tokens]
    if any(is_cut) and truncates:
        pairs = zip(sample.responses, is_cut, strict=True)
        responses = tuple(_shortened(member, sample, each) if is_long else each for each, is_long in pairs)
        row = member.tokenize(sample.model_copy(update={"responses": responses}), pixels)
    for place, tokens, reason in zip(places, row.unscored.tokens, row.unscored.reasons, strict=True):
        if tokens > member.max_length:
            advice = (
                "Truncating the response does not make it fit." if truncates else "`serve --too-long truncate` cuts it."
            )
            raise Refused("too_long", f"{place}: {reason} {advice}")
    for place, reason in zip(places, row.unscored.reasons, strict=True):
        if reason:
            raise Refused("bad_row", f"{place}: {reason}")
    return row, is_cut


def _shortened(member: RowScorer, sample: Sample, response: Turns) -> Turns:
    """Truncates as training does. Templated text has its prompt as its first part, which is never cut."""
    is_templated = response[0].role == "templated"

    def whole(turns: Turns) -> Turns:
        return (Turn("templated", (response[0].parts[0], turns[0].text)),) if is_templated else turns

    def fits(turns: Turns) -> bool:
        try:
            tokens = member.pretrained.chat.scored_tokens(sample.prompt, whole(turns), sample.image_sizes)
        except RowProblem:
            return False
        return len(tokens) <= member.max_length

    own = (Turn("templated", response[0].parts[1:]),) if is_templated else response
    # The search would start from the middle of a huge text, so first find a short start of it that is too long.
    size = WINDOW_CHARACTERS
    while size < len(own[-1].text) and fits(cut(own, size)):
        size *= 2
    return whole(truncated(cut(own, size), fits))
