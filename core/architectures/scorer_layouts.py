"""The on-disk layouts of scorers, ours and third-party. Torch-free, so that the harness can detect them too."""

from typing import Any

HEAD_FILE = "score_head.safetensors"
VALUE_HEAD_FILES = ("value_head.safetensors", "value_head.bin")
"""LLaMA-Factory saves a scorer as a language model with one of these beside it."""
PEFT_FILES = ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin")
APPLIED = "applied_"
"""Starts the names of an adapter's files among those of its base model, so that transformers does not act on them."""
ADAPTER_CONFIG = APPLIED + PEFT_FILES[0]
SAFE_RLHF_V_HEAD = "score_head.weight"
SAFE_RLHF_V_PREFIX = "model."
# In the order in which transformers looks for them.
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


def is_scalar_model(config: dict[str, Any]) -> bool:
    """Whether the config is that of a TL;DR reward model, which nests its backbone's config in `base_config`."""
    return isinstance(config.get("base_config"), dict)


def backbone_config(config: dict[str, Any]) -> dict[str, Any]:
    return dict(config["base_config"]) if is_scalar_model(config) else config


def is_classifier(config: dict[str, Any]) -> bool:
    return any(str(name).endswith("ForSequenceClassification") for name in config.get("architectures") or ())
