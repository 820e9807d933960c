"""Rotary position embeddings."""

from typing import Any

import torch

Rotation = tuple[torch.Tensor, torch.Tensor]
"""The cosines and the sines, as (tokens, 1, rotary size). The two halves of each are equal."""


def rotate(states: torch.Tensor, rotation: Rotation) -> torch.Tensor:
    """Applies RoPE to (tokens, heads, head size). With partial rotary embeddings, the rest of a head is unchanged."""
    cos, sin = rotation
    rotary_size = cos.shape[-1]
    if rotary_size < states.shape[-1]:
        return torch.cat([rotate(states[..., :rotary_size], rotation), states[..., rotary_size:]], dim=-1)
    rotated: torch.Tensor = _Rotate.apply(states, cos, sin[..., : rotary_size // 2])  # type: ignore[no-untyped-call]
    return rotated


class _Rotate(torch.autograd.Function):
    """Two passes over the states each way, where autograd takes five and seven. Its gradient is the rotation back."""

    @staticmethod
    def forward(context: Any, states: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        context.save_for_backward(cos, sin)
        return _turned(states, cos, sin, 1)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        cos, sin = context.saved_tensors
        return _turned(gradient, cos, sin, -1), None, None


def _turned(states: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, sign: int) -> torch.Tensor:
    turned, half = states * cos, sin.shape[-1]
    turned[..., :half].addcmul_(states[..., half:], sin, value=-sign)
    turned[..., half:].addcmul_(states[..., :half], sin, value=sign)
    return turned
