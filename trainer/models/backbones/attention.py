"""Our attention, in the form in which a transformers layer calls it."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.nn.functional import pad

from trainer.attention.attend import PackedRows, attend
from trainer.models.stacks.current import STACK

NAME = "scorewright_packed"


@dataclass(frozen=True)
class LayerRows(PackedRows):
    """It travels among the arguments of `forward`, so a layer that is recomputed gets it again."""

    wanted_tokens: torch.Tensor | None = None
    """If set, the last layer returns only these tokens."""
    wants_only_last: bool = False
    """Whether they are each sequence's last, as a scorer's are."""
    is_shortened: bool = False
    """Whether this layer computes queries for those alone."""
    key_offset: torch.Tensor | None = None
    """It is subtracted from this layer's keys."""


def rows_among(arguments: dict[str, Any]) -> LayerRows:
    rows = arguments.get("packed_rows") or getattr(arguments.get("attention_mask"), "packed_rows", None)
    if not isinstance(rows, LayerRows):
        raise NotImplementedError("its layers do not pass their arguments on")
    return rows


def with_changed_rows(arguments: dict[str, Any], **changes: Any) -> dict[str, Any]:
    return arguments | STACK.arguments_for_attention(replace(rows_among(arguments), **changes))


def use_our_attention(language_model: Any) -> None:
    STACK.set_attention(language_model, NAME, _attend)
    if language_model.config.model_type == "gpt_neox" and language_model.config.attention_bias:
        for layer in language_model.layers:
            layer.attention.register_forward_pre_hook(_without_key_bias, with_kwargs=True)


def spread(states: torch.Tensor, places: torch.Tensor, tokens: int) -> torch.Tensor:
    """Puts the states of some tokens at their places among all the tokens. The others get zeros."""
    return states.new_zeros((tokens, *states.shape[1:])).index_copy_(0, places, states)


def _attend(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """Takes (1, heads, tokens, head size), and returns (1, tokens, heads, head size).

    Any other argument is ignored. If that matters to a model, it fails the proof.
    """
    rows = rows_among(others | {"attention_mask": attention_mask})
    query, key, value = (each.squeeze(0).transpose(0, 1) for each in (query, key, value))
    scored = rows.wanted_tokens if rows.is_shortened else None
    output = attend(
        query if scored is None else query.index_select(0, scored),
        key if rows.key_offset is None else key - rows.key_offset,
        value,
        rows,
        scale=scaling,
        dropout=dropout,
        window=sliding_window,
        softcap=softcap,
        only_last=scored is not None,
    )
    return (output if scored is None else spread(output, scored, len(query)))[None], None


def _without_key_bias(attention: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Takes off the part of GPT-NeoX's key bias that is not rotated, which adds the same to all of a query's logits.

    Softmax ignores it. In Pythia it takes the logits to 77,000, where fp32 rounds them by 0.004.
    """
    bias = attention.query_key_value.bias.detach().view(-1, 3, attention.head_size)[:, 1]
    rotated = attention.rotary_ndims
    return args, with_changed_rows(kwargs, key_offset=pad(bias[:, rotated:], (rotated, 0)))
