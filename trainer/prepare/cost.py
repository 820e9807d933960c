"""Estimates the compute cost of training on a row, so that work can be balanced across ranks."""

from collections.abc import Sequence

from core.data.prefixes import packed_length
from trainer.models.pretrained import Pretrained


def row_cost(pretrained: Pretrained, sequences: Sequence[Sequence[int]]) -> int:
    """Returns the row's cost, where 1 is the cost of running one token through the linear layers."""
    text, shares_prefix = pretrained.config.get_text_config(), pretrained.computation.shares_prefix
    tokens = packed_length(sequences, shares_prefix)
    attention: float = tokens * max(map(len, sequences)) / (12 * text.hidden_size)
    image_tokens = sequences[0].count(pretrained.chat.image_token_id or -1) * (1 if shares_prefix else len(sequences))
    return round(tokens + attention + image_tokens * pretrained.cost_of_image_token)
