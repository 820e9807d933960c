"""Tokenizes a request's row for one model, under the server's rule for rows that are too long."""

from collections.abc import Callable, Sequence

from PIL.Image import Image

from core.data.problems import RowProblem
from core.data.rows import Sample, StoredImage, Turn, Turns
from trainer.models.loaded_member import LoadedMember, Tokenized
from trainer.models.tokenizer import WINDOW_CHARACTERS
from trainer.models.truncation import cut, truncated
from trainer.scoring.refusals import Refused


def tokenize_to_fit(
    member: LoadedMember, sample: Sample, places: Sequence[str], load: Callable[[StoredImage], Image], truncates: bool
) -> tuple[Tokenized, list[bool]]:
    """Returns the row, and whether each response was truncated. Refuses a row with a response that cannot be scored."""
    row = member.tokenize(sample, load)
    is_cut = [tokens > member.max_length for tokens in row.unscored.tokens]
    if any(is_cut) and truncates:
        pairs = zip(sample.responses, is_cut, strict=True)
        responses = tuple(_shortened(member, sample, each) if is_long else each for each, is_long in pairs)
        row = member.tokenize(sample.model_copy(update={"responses": responses}), load)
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


def _shortened(member: LoadedMember, sample: Sample, response: Turns) -> Turns:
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
