"""Finds and replaces parts of a transformers model without knowing its architecture.

Reference: models > Model types > Experts

No load-balancing loss is added, so the router learns from the task's loss alone, and the run says so. That loss depends
on which tokens share a micro-batch, so it would make the result depend on the number of ranks. An expert that gets no
token on some rank gets a gradient of zero there. LoRA and quantization apply to linear layers only, so they leave
stacked experts as they are.
"""

import copy
from typing import Any

from torch import nn

from trainer.engine.holding import whole_shape


def layers_of(language_model: nn.Module) -> nn.ModuleList:
    """Returns the model's list of layers, which is the list that holds the most parameters."""
    lists = (each for each in language_model.modules() if isinstance(each, nn.ModuleList))
    return max(lists, key=lambda layers: sum(whole_shape(each).numel() for each in layers.parameters()))


def has_experts(layers: nn.Module) -> bool:
    return any("expert" in name for name, _ in layers.named_parameters())


def name_of(part: nn.Module, module: nn.Module) -> str:
    return next(str(name) for name, each in module.named_modules() if each is part)


def with_submodule(module: Any, name: str, replacement: nn.Module) -> Any:
    """Returns a shallow copy of `module` with one submodule replaced. All the others are shared with the original."""
    child, _, rest = name.partition(".")
    changed = copy.copy(module)
    changed._modules = {
        **module._modules,
        child: with_submodule(module._modules[child], rest, replacement) if rest else replacement,
    }
    return changed
