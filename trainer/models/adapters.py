"""Adds, merges and saves LoRA adapters. peft injects them into the transformers layers that a backbone runs."""

import json
import re
from collections.abc import Container, Iterable, Iterator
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
from trainer.models.backbones.submodules import has_experts, name_of
from trainer.models.networks import Network, Policy, Scorer
from trainer.models.quantization import dequantized_weight
from trainer.models.weights import Weights, update_kept

Parts = Iterable[Container[torch.Tensor]]
"""A model's tensors, some at a time. Only those of the current part may have their values."""
NAME = "default"
CHUNK_ELEMENTS = 2**25
"""How much of a matrix is held in fp32 at a time. An LM head may have twenty times as many."""
UNTRAINED_DISTANCE = 0.1
"""From the nearest other row of the LM head, as a share of the rows' usual distance from their mean.

For SmolLM2-135M's closing token it is 0.02 in the base model, and 0.2 once that has been instruction-tuned.
"""


def is_untrained(lm_head: nn.Linear, token: int) -> bool:
    """Whether no hidden state can single this token out, since its row is much like another's, their mean or zero.

    So it is with the tokens that a base model reserves for chat templates. Adapting the layers below cannot help.
    """
    weight = lm_head.weight.detach()
    chunks, own = weight.split(max(1, CHUNK_ELEMENTS // weight.shape[1])), weight[token].float()
    mean = torch.stack([each.float().sum(0) for each in chunks]).sum(0) / len(weight)
    from_mean, from_own = (torch.cat([(each - row).norm(dim=1) for each in chunks]).cpu() for row in (mean, own))
    from_own[token] = min(from_mean[token].item(), own.norm().item())
    return bool(from_own.min() < UNTRAINED_DISTANCE * from_mean.median())


def add_adapters(model: Any, network: Network, settings: LoraSection, seed: int) -> None:
    """Adds adapters, and freezes everything else but a scorer's head. `lm_head=auto` counts as false here."""
    assert settings.rank and settings.alpha
    layers = network.backbone.layers
    path = name_of(layers, model)
    linear = {
        name.rpartition(".")[2]: each
        for name, each in layers.named_modules()
        if isinstance(each, nn.Linear | Conv1D) and not type(each).__name__.endswith("Router")  # it returns a tuple
    }
    if unknown := set(settings.targets or ()) - linear.keys():
        hint = f"It has: {', '.join(linear)}. lora.lm_head=true adapts a policy's LM head."
        raise BadInput(
            f"lora.targets: the model has no linear layer {min(unknown)}.", hint, cause="unknown_lora_target"
        )
    # Match on the full path, because a vision encoder has layers with the same names.
    pattern = rf"{re.escape(path)}\..*\.({'|'.join(sorted(settings.targets or linear))})"
    lm_head = model.get_output_embeddings() if settings.lm_head is True and isinstance(network, Policy) else None
    pattern += "" if lm_head is None else f"|{re.escape(name_of(lm_head, model))}"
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
    for parent in list(network.modules()):  # the network has its own reference to the LM head
        for name in [name for name, child in parent.named_children() if child is lm_head]:
            setattr(parent, name, model.get_output_embeddings())
    generator = torch.Generator().manual_seed(seed)
    for layer in _adapted(model).values():
        for part in (layer.lora_A, layer.lora_B):
            part.to(model.dtype)
        # peft's initialization, but drawn on the CPU so that it is the same on every device.
        bound, down = layer.in_features**-0.5, layer.lora_A[NAME].weight
        down.data.copy_(torch.empty(down.shape).uniform_(-bound, bound, generator=generator))
    if isinstance(network, Scorer):
        for head in (network.head, *network.backbone.head_layers().values()):
            head.requires_grad_(True)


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


def adapts_lm_head(model: Any) -> bool:
    return isinstance(model.get_output_embeddings(), LoraLayer)


def merged_rows(layer: Any) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Yields a layer's weight a few rows at a time: the base, and the merged value in fp32.

    peft's own merge would alter a model that may still train. The export's proof checks this one against peft.
    """
    up, down = (part[NAME].weight.detach().float() for part in (layer.lora_B, layer.lora_A))
    left, right = (down.T, up.T) if layer.fan_in_fan_out else (up, down)
    rows = max(1, CHUNK_ELEMENTS // right.shape[1])
    for base, own in zip(dequantized_weight(layer).split(rows), left.split(rows), strict=True):
        yield base, base.float() + layer.scaling[NAME] * own @ right


def merge_into(weights: Weights, model: Any) -> None:
    """Replaces any base weights one by one, so that each is freed as soon as its merged version exists."""
    for name, layer in _adapted(model).items():
        if (base := weights.get(f"{name}.weight")) is not None:
            weights[f"{name}.weight"] = torch.cat([merged.to(base) for _, merged in merged_rows(layer)])


def share_kept_in_bf16(model: Any, parts: Parts) -> float:
    """Returns how much of what the adapters learned would be left, if they were merged into bf16 weights."""
    layers = _adapted(model).values()
    found = [update_kept(*rows) for held in parts for it in layers if it.weight in held for rows in merged_rows(it)]
    kept, whole = (sum(each) for each in zip(*found, strict=True))
    return max(0.0, float(kept / whole)) if whole else 1.0


def write_adapter(
    model: Any, parts: Parts, folder: Path, base: str, revision: str | None, task: str | None, heads: list[str]
) -> Weights:
    weights = {
        f"base_model.model.{name.replace(f'.{NAME}.', '.')}": parameter.detach().to("cpu", copy=True)
        for held in parts
        for name, parameter in model.named_parameters()
        if parameter.requires_grad and parameter in held
    }
    save_file(weights, folder / "adapter_model.safetensors", {"format": "pt"})
    config = model.peft_config[NAME].to_dict()
    config |= {"base_model_name_or_path": base, "revision": revision, "task_type": task, "inference_mode": True}
    config |= {"modules_to_save": heads} if heads else {}
    if not isinstance(config["target_modules"], str):  # peft has shortened them, to names that experts have too
        config["target_modules"] = list(_adapted(model))
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2, sort_keys=True, default=sorted) + "\n")
    return weights
