"""How scorers lie on disk, ours and other people's. Free of torch, so that the harness can tell them too."""

from typing import Any

HEAD_FILE = "score_head.safetensors"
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
    """The TL;DR reward models."""
    return isinstance(config.get("base_config"), dict)


def backbone_config(config: dict[str, Any]) -> dict[str, Any]:
    return dict(config["base_config"]) if is_scalar_model(config) else config


def is_classifier(config: dict[str, Any]) -> bool:
    return any(str(name).endswith("ForSequenceClassification") for name in config.get("architectures") or ())
