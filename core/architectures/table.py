"""One table of what is known about each `model_type`. Both the harness and the trainer read it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from core.architectures.scorer_layouts import backbone_config
from core.base.errors import BadInput
from core.recipe.schema import ModelSection, StackName


@dataclass(frozen=True)
class Architecture:
    family: str
    """The name of the module in trainer/models/families/ that implements it."""
    defaults: Mapping[str, int] = field(default_factory=dict)
    """The default sizes of its transformers config class. A saved config omits values that equal them."""
    biased: tuple[str, ...] = ()
    """The linear layers that always have a bias."""
    biased_if: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """By config flag, the linear layers that have a bias when that flag is set."""
    has_sliding_window: bool = False
    """Whether `sliding_window` applies when the config has no `use_sliding_window`."""
    vision_encoder: str | None = None
    """For a multimodal type: the `model_type` of its vision encoder, when the config names none."""
    stack: StackName = "transformers-4.48"
    """The stack that `model.stack=auto` chooses for it."""


@dataclass(frozen=True)
class VisionArchitecture:
    defaults: Mapping[str, int]
    class_tokens: int = 0


LLAMA_SIZES = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
}
NEOX_SIZES = {
    "vocab_size": 50432,
    "hidden_size": 6144,
    "intermediate_size": 24576,
    "num_hidden_layers": 44,
    "num_attention_heads": 64,
}
VIT_SIZES = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "image_size": 224,
    "patch_size": 32,
}
QKV = ("q_proj", "k_proj", "v_proj")

ARCHITECTURES = {
    "gpt_neox": Architecture("gpt_neox", NEOX_SIZES),
    "idefics3": Architecture("idefics3", vision_encoder="idefics3_vision"),
    "llama": Architecture(
        "llama",
        LLAMA_SIZES,
        biased_if={"attention_bias": (*QKV, "o_proj"), "mlp_bias": ("gate_proj", "up_proj", "down_proj")},
    ),
    "llava": Architecture("llava", vision_encoder="clip_vision_model"),
    # Sequences are limited to the sliding window, and within it Mistral computes the same as Llama.
    "mistral": Architecture(
        "llama", LLAMA_SIZES | {"intermediate_size": 14336, "num_key_value_heads": 8}, has_sliding_window=True
    ),
    "qwen2": Architecture("llama", LLAMA_SIZES | {"vocab_size": 151936, "intermediate_size": 22016}, biased=QKV),
}
VISION_ARCHITECTURES = {
    "clip_vision_model": VisionArchitecture(VIT_SIZES, class_tokens=1),
    "siglip_vision_model": VisionArchitecture(VIT_SIZES | {"patch_size": 16}),
    "idefics3_vision": VisionArchitecture(VIT_SIZES | {"hidden_size": 1152}),
}


def architecture_of(model_type: object, model_name: str) -> Architecture:
    """Returns the table's entry for `model_type`. An unsupported type raises an error that names the model."""
    if not isinstance(model_type, str) or model_type not in ARCHITECTURES:
        raise BadInput(
            f"{model_name} has the architecture {model_type}, which Scorewright does not train.",
            f"It trains these values of model_type: {', '.join(ARCHITECTURES)}.",
        )
    return ARCHITECTURES[model_type]


def is_multimodal(config: Mapping[str, Any]) -> bool:
    return "vision_config" in config


def stack_for(settings: ModelSection, config: dict[str, Any]) -> StackName:
    """Returns the stack that the recipe names or, for `auto`, the default stack of the model's type."""
    if settings.stack != "auto":
        return settings.stack
    return architecture_of(backbone_config(config).get("model_type"), settings.source).stack
