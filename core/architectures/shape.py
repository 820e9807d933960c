"""A model's parameter counts and sizes.

For the transformers-4.48 stack they are computed here from the config, and a test checks them against transformers'
models. On transformers-5 the inspect stage measures them.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from core.architectures.table import (
    ARCHITECTURES,
    LLAMA_SIZES,
    VISION_ARCHITECTURES,
    VIT_SIZES,
    Architecture,
    is_multimodal,
)
from core.base.errors import BadInput
from core.kinds import RM, Kind
from core.recipe.schema import LoraSection


@dataclass(frozen=True)
class Shape:
    trainable: int
    frozen: int
    quantized: int
    """How many of the frozen parameters are stored in 4 bits."""
    layers: int
    width: int
    key_width: int
    mlp_width: int
    is_gated: bool
    matrices: tuple[int, ...]
    """The number of elements in each trained matrix, in the model's parameter order."""
    vocabulary: int
    """The vocabulary size, or 0 for a scorer, which computes no logits."""
    image_tokens: int
    """The number of tokens for an image that is not split into tiles or, where that follows its size, the most."""
    pixels_per_token: int = 0
    """0 unless an image's tokens follow its size."""
    saved_per_token: int | None = None
    """The activation bytes that one layer saves for a token, if they were measured on the model's own code."""
    shares_prefix: bool = True
    has_experts: bool = False
    in_layers: int = 0
    """The parameters of the language model's layers."""
    by_layer: tuple[int, ...] = ()
    """The parameters of each layer that ZeRO-3 can gather by itself. The embedding may count as one."""

    @property
    def parameters(self) -> int:
        return self.trainable + self.frozen

    @property
    def outer(self) -> int:
        """The parameters that ZeRO-3 gathers for a whole pass."""
        return self.parameters - sum(self.by_layer)


def shape_of(config: dict[str, Any], kind: Kind = RM, lora: LoraSection = LoraSection()) -> Shape:  # noqa: B008
    is_policy = kind.trains_policy
    text = config.get("text_config") or {} if is_multimodal(config) else config
    text = _with_defaults(text, _language_model(text).defaults)
    width, embedding, layers = text["hidden_size"], text["vocab_size"] * text["hidden_size"], text["num_hidden_layers"]
    is_neox = not _language_model(text).is_gated
    layer, final_norm = (_neox_layer_parameters(text), 2 * width) if is_neox else (_llama_layer_parameters(text), width)
    lm_head = 0 if text.get("tie_word_embeddings") else embedding
    linear, head = _linear_layers(text), lm_head if is_policy else width
    trainable = embedding + layers * layer + final_norm + head
    matrices = [embedding, *list(map(math.prod, linear.values())) * layers]
    frozen = image_tokens = 0
    if is_multimodal(config):
        projector, biases, encoder, image_tokens = _vision_sizes(config, width)
        trainable += sum(projector) + biases
        matrices += projector
        frozen = encoder + (0 if is_policy else lm_head)
    if lora.rank:
        if unknown := set(lora.targets or ()) - linear.keys():
            raise BadInput(
                f"lora.targets: the model has no linear layer {min(unknown)}.",
                f"It has: {', '.join(linear)}.",
                cause="unknown_lora_target",
            )
        head = 0 if is_policy else width
        frozen += trainable - head
        adapted = [sides for name, sides in linear.items() if name in (lora.targets or linear)]
        matrices = [lora.rank * side for sides in adapted for side in sides] * layers
        trainable, layer = head + sum(matrices), layer + sum(matrices) // layers
    return Shape(
        trainable=trainable,
        frozen=frozen,
        quantized=layers * sum(map(math.prod, linear.values())) if lora.quantize else 0,
        layers=layers,
        width=width,
        key_width=width if is_neox else linear["k_proj"][1],
        mlp_width=text["intermediate_size"],
        is_gated=not is_neox,
        matrices=(*matrices, head) if head else tuple(matrices),
        vocabulary=text["vocab_size"] if is_policy else 0,
        image_tokens=image_tokens,
        in_layers=layers * layer,
        by_layer=(*[embedding] * (bool(lm_head) or not is_policy), *[layer] * layers),
    )


def _linear_layers(text: dict[str, Any]) -> dict[str, tuple[int, int]]:
    """Returns the input and output size of each linear layer in one decoder layer."""
    width, mlp, heads = text["hidden_size"], text["intermediate_size"], text["num_attention_heads"]
    if not _language_model(text).is_gated:
        attention = {"query_key_value": (width, 3 * width), "dense": (width, width)}
        return attention | {"dense_h_to_4h": (width, mlp), "dense_4h_to_h": (mlp, width)}
    head = text.get("head_dim", width // heads)
    queries, keys = head * heads, head * text.get("num_key_value_heads", heads)
    attention = {
        "q_proj": (width, queries),
        "k_proj": (width, keys),
        "v_proj": (width, keys),
        "o_proj": (queries, width),
    }
    return attention | {"gate_proj": (width, mlp), "up_proj": (width, mlp), "down_proj": (mlp, width)}


def _language_model(text: dict[str, Any]) -> Architecture:
    """Looks up a language model's architecture, which is Llama if a multimodal config names none."""
    return ARCHITECTURES.get(text.get("model_type", ""), ARCHITECTURES["llama"])


def _with_defaults(config: dict[str, Any], defaults: Mapping[str, int]) -> dict[str, Any]:
    given = {key: value for key, value in config.items() if value is not None}
    for key in given.keys() & {*LLAMA_SIZES, *VIT_SIZES, "head_dim", "num_key_value_heads"}:
        if type(given[key]) is not int or given[key] < 1:
            raise BadInput(
                f"the model's config.json has {key}: {given[key]!r}.",
                "It must be a whole number above 0.",
                cause="bad_config",
            )
    return {**defaults, **given}


def _llama_layer_parameters(text: dict[str, Any]) -> int:
    linear, architecture = _linear_layers(text), _language_model(text)
    optional = [name for flag, names in architecture.biased_if.items() if text.get(flag) for name in names]
    biased = [*architecture.biased, *optional]
    return int(sum(map(math.prod, linear.values())) + sum(linear[name][1] for name in biased) + 2 * text["hidden_size"])


def _neox_layer_parameters(text: dict[str, Any]) -> int:
    width, mlp = text["hidden_size"], text["intermediate_size"]
    return int(width * (4 * width + 2 * mlp + 5) + mlp + text.get("attention_bias", True) * 4 * width)


def _vision_sizes(config: dict[str, Any], text_width: int) -> tuple[list[int], int, int, int]:
    """Returns the projector's matrix sizes and bias count, the vision encoder's parameters, and tokens per image."""
    is_llava = config["model_type"] == "llava"
    default = VISION_ARCHITECTURES[ARCHITECTURES[config["model_type"]].vision_encoder or "clip_vision_model"]
    architecture = VISION_ARCHITECTURES.get(config["vision_config"].get("model_type"), default)
    encoder = _with_defaults(config["vision_config"], architecture.defaults)
    width, patch = encoder["hidden_size"], encoder["patch_size"]
    patches = (encoder["image_size"] // patch) ** 2
    extra_vectors = 6 if architecture.class_tokens else 3  # the class token, norms and biases
    parameters = width * (3 * patch**2 + patches + extra_vectors) + encoder[
        "num_hidden_layers"
    ] * _neox_layer_parameters(encoder)
    if is_llava:
        biases = 2 * config.get("multimodal_projector_bias", True)
        tokens = (
            patches + architecture.class_tokens - (config.get("vision_feature_select_strategy", "default") == "default")
        )
        return [text_width * width, text_width**2], biases * text_width, parameters, tokens
    merged = config.get("scale_factor", 2) ** 2
    return [text_width * width * merged], 0, parameters, patches // merged
