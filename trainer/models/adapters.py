"""Adds, merges and saves LoRA adapters. peft injects them into the transformers layers that a backbone runs."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora.layer import LoraLayer
from safetensors.torch import save_file
from torch import nn
from transformers.pytorch_utils import Conv1D

from core.base.errors import BadInput
from core.recipe.schema import LoraSection
from trainer.models.networks import Network, Scorer
from trainer.models.quantization import dequantized_weight
from trainer.models.submodules import has_experts, name_of
from trainer.models.weights import Weights

NAME = "default"


def add_adapters(model: Any, network: Network, settings: LoraSection, seed: int) -> None:
    """Adds adapters, and freezes everything else but a scorer's head."""
    assert settings.rank and settings.alpha
    layers = network.backbone.layers
    path = name_of(layers, model)
    linear = {
        name.rpartition(".")[2]: each for name, each in layers.named_modules() if isinstance(each, nn.Linear | Conv1D)
    }
    for name in set(settings.targets or ()) - linear.keys():
        raise BadInput(f"lora.targets: the model has no linear layer {name}.", f"It has: {', '.join(linear)}.")
    # Match on the full path, because a vision encoder has layers with the same names.
    pattern = rf"{re.escape(path)}\..*\.({'|'.join(sorted(settings.targets or linear))})"
    # Given a pattern, peft would take an MLP's names to mean the experts' stacked weights too. Those stay frozen.
    targets = (
        [name for name, _ in model.named_modules() if re.fullmatch(pattern, name)] if has_experts(layers) else pattern
    )
    config = LoraConfig(
        r=settings.rank,
        lora_alpha=settings.alpha,
        lora_dropout=settings.dropout,
        target_modules=targets,
        fan_in_fan_out=any(isinstance(each, Conv1D) for each in linear.values()),
    )
    model.is_loaded_in_4bit = settings.quantize is not None
    inject_adapter_in_model(config, model)
    model.is_loaded_in_4bit = False  # or transformers would refuse to save it
    generator = torch.Generator().manual_seed(seed)
    for layer in _adapted(model).values():
        for part in (layer.lora_A, layer.lora_B):
            part.to(model.dtype)
        # peft's initialization, but drawn on the CPU so that it is the same on every device.
        bound, down = layer.in_features**-0.5, layer.lora_A[NAME].weight
        down.data.copy_(torch.empty(down.shape).uniform_(-bound, bound, generator=generator))
    for head in (network.head, *network.backbone.head_layers().values()):
        head.requires_grad_(isinstance(network, Scorer))


@contextmanager
def adapters_off(model: Any) -> Iterator[None]:
    """Computes the base model. peft's own switch would also change which parameters are trained."""
    layers = _adapted(model).values()
    for layer in layers:
        layer._disable_adapters = True
    try:
        yield
    finally:
        for layer in layers:
            layer._disable_adapters = False


def _adapted(model: Any) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if isinstance(module, LoraLayer)}


@torch.no_grad()
def merged(model: Any, weights: Weights) -> Weights:
    """Returns the weights with the adapters merged in. peft's own merge would alter a model that may still train.

    It empties `weights`, so that each tensor is freed as soon as its merged version exists.
    """
    # Keys that continue after ".weight." hold a quantized weight's scales.
    plain = {
        name.replace(".base_layer.", "."): each
        for name, each in weights.items()
        if not re.search(r"\.lora_|\.weight\.", name)
    }
    weights.clear()
    for name, module in model.named_modules():
        if hasattr(getattr(module, "weight", None), "quant_state") and not name.endswith(".base_layer"):
            plain[f"{name}.weight"] = dequantized_weight(module).to("cpu", model.dtype)
    for name, layer in _adapted(model).items():
        change = layer.scaling[NAME] * layer.lora_B[NAME].weight.float() @ layer.lora_A[NAME].weight.float()
        change = change.T if layer.fan_in_fan_out else change
        plain[f"{name}.weight"] = (dequantized_weight(layer).float() + change).to("cpu", model.dtype)
    return plain


def write_adapter(
    model: Any, folder: Path, base: str, revision: str | None, task: str | None, heads: list[str]
) -> None:
    weights = {
        f"base_model.model.{name.replace(f'.{NAME}.', '.')}": parameter.detach().to("cpu", copy=True)
        for name, parameter in model.named_parameters()
        if parameter.requires_grad
    }
    save_file(weights, folder / "adapter_model.safetensors", {"format": "pt"})
    config = model.peft_config[NAME].to_dict()
    config |= {"base_model_name_or_path": base, "revision": revision, "task_type": task, "inference_mode": True}
    config |= {"modules_to_save": heads} if heads else {}
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2, sort_keys=True, default=sorted) + "\n")
