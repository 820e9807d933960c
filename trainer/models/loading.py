"""Builds the network that a recipe or a scoring job asks for."""

from typing import Any

import torch

from core.recipe.schema import POLICIES, Kind, Recipe
from trainer.models.family import Family
from trainer.models.networks import Network

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}
CPU = torch.device("cpu")


def load_for_training(family: Family, kind: Kind, recipe: Recipe, device: torch.device) -> Network:
    dtype, lora, seed = DTYPES[recipe.train.precision], recipe.lora, recipe.train.seed
    first_on = CPU if lora.quantize else device
    network = family.load_policy(dtype, first_on) if kind in POLICIES else family.load(dtype, first_on, seed)
    set_up_for_training(family.model, network, recipe, device)
    return network


def set_up_for_training(model: Any, network: Network, recipe: Recipe, device: torch.device) -> None:
    lora = recipe.lora
    if lora.quantize:
        _quantise(network, 4, device)
    if lora.rank:
        from trainer.models.adapters import add_adapters  # peft takes a second to import

        add_adapters(model, network, lora, recipe.train.seed)
    network.decoder.recompute_layers = recipe.compute.recomputed


def load_for_scoring(family: Family, precision: str, bits: int | None, device: torch.device) -> Network:
    network = family.load(DTYPES[precision], CPU if bits else device, seed=None)
    if bits:
        _quantise(network, bits, device)
    return network.eval().requires_grad_(False)


def _quantise(network: Network, bits: int, device: torch.device) -> None:
    """From host memory, so that the device never holds the whole weights."""
    from trainer.models.quantization import quantise

    quantise(network.decoder.model.layers, bits, device)
    network.to(device)
