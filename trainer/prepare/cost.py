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
    return round(tokens + attention + image_tokens * _cost_of_image_token(pretrained))


def _cost_of_image_token(pretrained: Pretrained) -> float:
    if not pretrained.is_multimodal:
        return 0.0
    encoder, text = pretrained.config.vision_config, pretrained.config.text_config
    patches = getattr(pretrained.config, "scale_factor", getattr(encoder, "spatial_merge_size", 1)) ** 2
    layers = getattr(encoder, "depth", None) or encoder.num_hidden_layers
    forward_only = layers * getattr(encoder, "embed_dim", encoder.hidden_size) ** 2 / 3
    return float(patches * forward_only / (text.num_hidden_layers * text.hidden_size**2))
