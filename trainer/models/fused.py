"""The norm, gated activation and rotation of Llama's layers, with backward passes that save little."""

from typing import Any

import torch
from torch.nn.functional import silu

# Llama's RMSNorm and gated MLP activation, with backward passes that save only their inputs.
# This cuts a layer's activation memory by a quarter, at the cost of one extra elementwise product each.


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, states: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
        length = torch.linalg.vector_norm(states, dim=-1, keepdim=True, dtype=torch.float32)
        scale = torch.rsqrt(length.square() / states.shape[-1] + epsilon)
        context.save_for_backward(states, weight, scale)
        return (states * scale).to(states.dtype).mul_(weight)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None, None]:
        states, weight, scale = context.saved_tensors
        normed = states * scale
        product = gradient * normed
        weight_grad = product.sum(0).to(weight.dtype) if context.needs_input_grad[1] else None
        input_grad = normed.mul_(-product.mul_(weight).mean(-1, keepdim=True)).addcmul_(gradient, weight).mul_(scale)
        return input_grad.to(states.dtype), weight_grad, None


class _GatedSilu(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        context.save_for_backward(gate, up)
        return silu(gate).mul_(up)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        gate, up = context.saved_tensors
        of_gate = gradient * up
        return torch.ops.aten.silu_backward(of_gate, gate, grad_input=of_gate), silu(gate).mul_(gradient)


def rms_norm(norm: Any, states: torch.Tensor) -> torch.Tensor:
    """Applies the RMSNorm module `norm` to `states` of shape (tokens, width)."""
    normed: torch.Tensor = _RmsNorm.apply(states, norm.weight, norm.variance_epsilon)  # type: ignore[no-untyped-call]
    return normed


def gated_mlp(mlp: Any, states: torch.Tensor) -> torch.Tensor:
    gate, up = mlp.gate_proj(states), mlp.up_proj(states)
    is_silu = type(mlp.act_fn).__name__ in ("SiLU", "SiLUActivation")  # torch's class, and transformers 5's
    gated = _GatedSilu.apply(gate, up) if is_silu else mlp.act_fn(gate) * up  # type: ignore[no-untyped-call]
    output: torch.Tensor = mlp.down_proj(gated)
    return output


# Rotary position embeddings.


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
