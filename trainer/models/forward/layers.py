"""Our changes to a model's own layers: recomputation, gradients for unused parts, and memory-efficient operations."""

import inspect
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from trainer.models.fused import gated_mlp, rms_norm

GATED_MLP = {"gate_proj", "up_proj", "down_proj", "act_fn"}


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


def use_memory_efficient(language_model: nn.Module) -> None:
    """Replaces whatever looks like Llama's norm or MLP. Only the proof can tell whether it computes the same."""
    for module in language_model.modules():
        own = {name for name, _ in (*module.named_children(), *module.named_parameters(recurse=False))}
        if type(module).__name__.endswith("RMSNorm") and own == {"weight"} and hasattr(module, "variance_epsilon"):
            module.forward = partial(_norm, module)
        elif own == GATED_MLP and set(inspect.unwrap(type(module).forward).__code__.co_names) == GATED_MLP:
            # Its code uses nothing else. A clamp or dropout there would not show in the proof.
            module.forward = partial(gated_mlp, module)


def _norm(module: nn.Module, states: torch.Tensor) -> torch.Tensor:
    return rms_norm(module, states.flatten(0, -2)).view(states.shape)
