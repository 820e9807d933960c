"""Our changes to how a model's layers run: recomputation, gradients for unused parts, and a shorter last layer."""

import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from trainer.models.backbones.attention import rows_among, spread, with_changed_rows
from trainer.models.backbones.submodules import with_submodule

PER_TOKEN_PARTS = re.compile(r"(self_attn|attention)\.(q_proj|o_proj|dense)|post_attention_layernorm|mlp")
"""The parts of a layer whose output for one token no other token reads in that layer."""


class _Anchor(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, *parameters: torch.Tensor) -> torch.Tensor:
        context.parameters = parameters
        return parameters[0].new_zeros(())

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(each.new_zeros(()).expand_as(each) for each in context.parameters)


def anchor(parameters: Iterable[nn.Parameter]) -> torch.Tensor | None:
    """Returns a zero that gives each trained parameter a gradient, or None if there is no need.

    ZeRO-2 hangs unless every rank finishes the same gradients in the same order. Make the anchor before anything uses
    the parameters, and add it to the result. Autograd then runs it after all their uses, however many there were.
    """
    trained = [each for each in parameters if each.requires_grad] if torch.is_grad_enabled() else []
    return _Anchor.apply(*trained) if trained else None  # type: ignore[no-untyped-call]


def turn_off_layer_drop(model: nn.Module) -> None:
    """A layer that is skipped at random would give the ranks different gradients, and may be the shortened last one."""
    module: Any
    for module in model.modules():
        if hasattr(module, "layerdrop"):
            module.layerdrop = 0.0


def wrap_layers(layers: nn.ModuleList, recomputed: Callable[[], int]) -> None:
    """Makes the first `recomputed()` layers recompute, and anchors any layer that has a list of parts, like experts."""

    def run(index: int, forward: Callable[..., Any], is_anchored: bool, *args: Any, **kwargs: Any) -> Any:
        zero = anchor(layers[index].parameters()) if is_anchored else None
        if index < recomputed() and torch.is_grad_enabled():
            output = checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)
        else:
            output = forward(*args, **kwargs)
        if zero is None:
            return output
        return output + zero if isinstance(output, torch.Tensor) else (output[0] + zero, *output[1:])

    for index, layer in enumerate(layers):
        has_lists = any(isinstance(each, nn.ModuleList | nn.ModuleDict) for each in layer.modules())
        layer.forward = partial(run, index, layer.forward, has_lists)


def shorten_last_layer(layers: nn.ModuleList) -> None:
    """Makes it return only a pass's `wanted_tokens`. For a scorer it computes little but keys for the others.

    Only the proof can tell whether a model then computes the same.
    """
    layers[-1].forward = partial(_run_last_layer, layers[-1])


def _run_last_layer(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    rows, shortened = rows_among(kwargs), layer
    if (wanted := rows.wanted_tokens) is None:
        return type(layer).forward(layer, *args, **kwargs)
    if rows.wants_only_last:
        kwargs = with_changed_rows(kwargs, is_shortened=True)
        for name, part in layer.named_modules():  # copied in each pass, as adapters and quantization replace the parts
            if PER_TOKEN_PARTS.fullmatch(name):
                shortened = with_submodule(shortened, name, _AtTokens(part, wanted))
    output = type(layer).forward(shortened, *args, **kwargs)
    is_tensor = isinstance(output, torch.Tensor)
    # Along the first dimension, a CPU sums the gradients of a token that is wanted many times with less rounding.
    states = (output if is_tensor else output[0]).squeeze(0).index_select(0, wanted)[None]
    return states if is_tensor else (states, *output[1:])


class _AtTokens(nn.Module):
    """Runs a part on some of the tokens, and keeps the shape that the layer's own code expects."""

    def __init__(self, part: nn.Module, places: torch.Tensor) -> None:
        super().__init__()
        self.part, self.places = part, places

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        output = self.part(states.index_select(1, self.places))
        return spread(output.squeeze(0), self.places, states.shape[1])[None]
