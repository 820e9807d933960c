"""What is known about each `model_type`, and which stack it runs on. Both the harness and the trainer read it.

Reference: models > Model types

The score head is one linear layer, with no bias unless it came with one, on the last token's hidden state after the
final norm. An encoder keeps its own classifier instead, and can only be a scorer. A vision encoder is frozen, and
everything after it is trained: the projector, the language model and the head.

Weights may be safetensors or `.bin`, which is loaded as weights only, in one file or sharded. A model's remote code is
never run, and a model that needs it is refused by name.

A scorer is saved as a classifier, but for types that take images and `granite`, which are saved as a language model and
a head. A classifier loads with `AutoModelForSequenceClassification`. A language model loads with its usual class, and
its head is in score_head.safetensors, under the key `weight`. A policy is saved as its base model was.

Reference: models > Model types > Other causal language models

Any other that transformers 5.27.1 has can be tried. If it also has an image or audio encoder, as Gemma 4 does, it takes
only text, and that encoder is frozen. It is refused if transformers cannot build it with the locked packages, or if it
fails [the proof](#the-proof-of-sharing) even on whole sequences. Llama 4 and Mllama are refused.

Reference: models > Model types > What is tested

One test compares a small random model of each type with plain transformers on whole sequences, in fp32. Scores agree
within 1e-5 and gradients within 1e-4, and the export reloads with the same scores. That test leaves out `qwen3_vl_moe`,
`qwen3_5_moe`, `xlm-roberta`, `camembert`, `albert`, `electra`, `mpnet` and `deberta`, which use the same code as tested
types.

Real weights have been run for SmolLM2, Pythia, GPT-2, SmolVLM, SmolVLM2, DistilBERT, ModernBERT and a BERT
cross-encoder. No Qwen, Gemma, Phi, OLMo or Granite weights have.

Reference: models > Stacks

A stack is a hash-locked set of the trainer's packages. Both have the same torch and DeepSpeed, and compute a model by
its own `forward`, with our attention registered in it. That honours the model's scale, soft caps and attention within
an image. `model.stack=auto` takes `transformers-4.48` for the types that it trains, unless transformers 5 saved the
model, and otherwise `transformers-5` (5.27.1). The run says why. `transformers-4.48` refuses a config whose RoPE
settings are only in `rope_parameters`, as it would ignore them. On it, a row must also fit in the model's sliding
window. On `transformers-5` the window is honoured, and does not limit a row.

The receipt records the stack, and `resume`, `replay` and `bundle` use it. The scoring commands choose one as `train`
does. If one of their models needs `transformers-5`, they all run on it, and the command says so.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from core.architectures.scorer_layouts import backbone_config
from core.base.errors import BadInput
from core.recipe.schema import ModelSection, StackName

# The causal language models that the transformers-5 stack has code for. A test compares the list with that stack.
# It lets the harness refuse any other type at once, before it builds a runtime or downloads any weights.
_NAMES = """
afmoe apertus apertus1p5_text arcee aria_text axk1 axk2 bailing_hybrid bamba beam bert-generation biogpt bitnet
bloom blt codegen cohere cohere2 cohere2_moe cohere_compass_text cpmant ctrl cwm dbrx deepseek_v2 deepseek_v3
deepseek_v32 deepseek_v4 diffllama doge dory dots1 dots3_note dots3_note_text emu3 ergo ernie4_5 ernie4_5_moe exaone
exaone4 exaone_moe falcon falcon_h1 falcon_mamba flex_olmo flint fuyu gemma gemma2 gemma3 gemma3_text gemma3n
gemma3n_text gemma4 gemma4_assistant gemma4_text gemma4_unified gemma4_unified_assistant gemma4_unified_text git glm
glm4 glm4_moe glm4_moe_lite glm_moe_dsa got_ocr2 gpt-sw3 gpt2 gpt_bigcode gpt_neo gpt_neox gpt_neox_japanese gpt_oss
gptj granite granite_swa granitemoe granitemoe_swa granitemoehybrid granitemoeshared helium hrm_text
hunyuan_v1_dense hunyuan_v1_moe hy_v3 hy_v4 hyperclovax inkling2_loop_text inkling2_text inkling_text internlm3
iquestcoder jais2 jamba jetmoe kimi_linear kolibri1 kolibri1_1 laguna lara_mini lfm2 lfm2_moe lfm3 llama llama4
llama4_text longcat_flash mamba mamba2 mellum mimo_v2_flash minicpm3 minicpm5_moe minimax minimax_m2
minimax_m3_vl_text ministral ministral3 mistral mixtral mllama modernbert-decoder moshi mpt musicgen musicgen_melody
nanochat nemotron nemotron_h olmo olmo2 olmo3 olmo_hybrid olmoe openai-gpt opt param2moe persimmon phi phi3
phi4_multimodal phimoe qwen2 qwen2_moe qwen3 qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen3_5_text qwen3_moe qwen3_next
qwen4 qwen4_exp qwen4_exp_text qwen4_moe qwen4_moe_text qwen4_text recurrent_gemma rwkv sarvam_mla sarvam_moe
seed_oss smollm3 solar_open stablelm starcoder2 trocr vaultgemma whisper xglm xlnet xlstm youtu zamba zamba2 zaya
"""
CAUSAL_TYPES = frozenset(_NAMES.split())


@dataclass(frozen=True)
class Architecture:
    is_on_4_48: bool = False
    """Whether the transformers-4.48 stack trains it. The harness then computes its sizes from the next four fields."""
    defaults: Mapping[str, int] = field(default_factory=dict)
    """The default sizes of its transformers config class. A saved config omits values that equal them."""
    biased: tuple[str, ...] = ()
    """The linear layers that always have a bias."""
    biased_if: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """By config flag, the linear layers that have a bias when that flag is set."""
    is_gated: bool = True
    """Whether it has Llama's layers, with a gated MLP, and not GPT-NeoX's."""
    has_sliding_window: bool = False
    """Whether `sliding_window` applies when the config has no `use_sliding_window`."""
    vision_encoder: str | None = None
    """For a multimodal type: the `model_type` of its vision encoder, when the config names none."""
    vision_family: str | None = None
    """For a type that takes images: its module in trainer/encoding/."""
    is_encoder: bool = False
    unused_positions: int = 0
    """How many of its position embeddings no token gets."""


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
    "gpt_neox": Architecture(is_on_4_48=True, defaults=NEOX_SIZES, is_gated=False),
    "idefics3": Architecture(is_on_4_48=True, vision_encoder="idefics3_vision", vision_family="smolvlm"),
    "llama": Architecture(
        is_on_4_48=True,
        defaults=LLAMA_SIZES,
        biased_if={"attention_bias": (*QKV, "o_proj"), "mlp_bias": ("gate_proj", "up_proj", "down_proj")},
    ),
    "llava": Architecture(is_on_4_48=True, vision_encoder="clip_vision_model", vision_family="llava"),
    "mistral": Architecture(
        is_on_4_48=True,
        defaults=LLAMA_SIZES | {"intermediate_size": 14336, "num_key_value_heads": 8},
        has_sliding_window=True,
    ),
    "qwen2": Architecture(
        is_on_4_48=True, defaults=LLAMA_SIZES | {"vocab_size": 151936, "intermediate_size": 22016}, biased=QKV
    ),
    # The rest need transformers-5, where a causal language model that takes only text needs no line.
    **dict.fromkeys(
        ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"),
        Architecture(vision_family="qwen_vl"),
    ),
    "gemma3": Architecture(vision_family="gemma3"),
    "llava_next": Architecture(vision_family="llava_next"),
    "smolvlm": Architecture(vision_family="smolvlm"),
    **dict.fromkeys(
        ("albert", "bert", "deberta", "deberta-v2", "distilbert", "electra", "modernbert"),
        Architecture(is_encoder=True),
    ),
    **dict.fromkeys(
        ("camembert", "mpnet", "roberta", "xlm-roberta"), Architecture(is_encoder=True, unused_positions=2)
    ),
}
KNOWN_MODELS = {
    "llama": "Llama, SmolLM2",
    "mistral": "Mistral",
    "qwen2": "Qwen2.5",
    "gpt_neox": "Pythia",
    "qwen3": "Qwen3",
    "qwen3_moe": "Qwen3 with experts",
    "qwen3_5_text": "Qwen3.5 without its vision encoder",
    "gemma2": "Gemma 2",
    "gemma3_text": "Gemma 3 1B",
    "phi3": "Phi-3, Phi-4",
    "olmo2": "OLMo 2",
    "smollm3": "SmolLM3",
    "gpt2": "GPT-2",
    "granite": "Granite 3",
    "llava": "LLaVA-1.5, with CLIP or SigLIP",
    "llava_next": "LLaVA-NeXT",
    "idefics3": "SmolVLM",
    "smolvlm": "SmolVLM2",
    "gemma3": "Gemma 3",
    "qwen2_vl": "Qwen2-VL",
    "qwen2_5_vl": "Qwen2.5-VL",
    "qwen3_vl": "Qwen3-VL",
    "qwen3_vl_moe": "Qwen3-VL with experts",
    "qwen3_5": "Qwen3.5",
    "qwen3_5_moe": "Qwen3.5 with experts",
    **{name: "Encoders, as scorers only" for name, each in ARCHITECTURES.items() if each.is_encoder},
}
"""The types that the reference lists, with the models that have each."""
RECURRENT_TYPES = ("qwen3_5", "qwen3_5_moe", "qwen3_5_text")
"""Those of them that the reference says cannot share a prefix, beside the encoders. In a run, the proof decides."""
VISION_ARCHITECTURES = {
    "clip_vision_model": VisionArchitecture(VIT_SIZES, class_tokens=1),
    "siglip_vision_model": VisionArchitecture(VIT_SIZES | {"patch_size": 16}),
    "idefics3_vision": VisionArchitecture(VIT_SIZES | {"hidden_size": 1152}),
}


def architecture_of(config: Mapping[str, Any], model_name: str) -> Architecture:
    """Returns what is known of a config's type. A type that no stack trains raises an error that names the model."""
    model_type = backbone_config(dict(config)).get("model_type")
    if isinstance(model_type, str) and (model_type in ARCHITECTURES or model_type in CAUSAL_TYPES):
        return ARCHITECTURES.get(model_type, Architecture())
    if config.get("auto_map"):
        raise needs_remote_code(model_name, f"the architecture {model_type}")
    raise BadInput(
        f"{model_name} has the architecture {model_type}, which Scorewright does not train.",
        "It trains causal language models, and the vision models and encoders that docs/reference/models.md lists.",
        cause="unknown_architecture",
    )


def needs_remote_code(model_name: str, part: str) -> BadInput:
    return BadInput(
        f"{model_name} has {part}, which needs the model's own remote code. Scorewright never runs that.",
        "Use a version of the model that was converted to one of transformers' own classes.",
        cause="remote_code",
    )


def refuse_newer_type(model_type: object, model_name: str) -> None:
    if not ARCHITECTURES.get(str(model_type), Architecture()).is_on_4_48:
        raise BadInput(
            f"{model_name} has the architecture {model_type}, which the transformers-4.48 stack does not train.",
            "Set model.stack to auto or transformers-5.",
            cause="needs_newer_stack",
        )


def is_multimodal(config: Mapping[str, Any]) -> bool:
    """Whether we give the model images. A type with no vision family takes only text, even if it has an encoder."""
    return "vision_config" in config and bool(
        ARCHITECTURES.get(str(config.get("model_type")), Architecture()).vision_family
    )


def stack_for(settings: ModelSection, config: dict[str, Any]) -> StackName:
    """Returns the stack that the recipe names or, for `auto`, the oldest that reads and trains the model."""
    if settings.stack == "auto":
        return "transformers-5" if why_newer_stack(config) else "transformers-4.48"
    if settings.stack == "transformers-4.48":
        for model_type in _types(config):
            refuse_newer_type(model_type, settings.source)
        if _hides_rope(config):
            raise BadInput(
                f"{settings.source} has its RoPE settings in rope_parameters, which transformers-4.48 would ignore.",
                "Set model.stack to auto or transformers-5.",
                cause="hidden_rope",
            )
    return settings.stack


def why_newer_stack(config: dict[str, Any]) -> str | None:
    """Returns why transformers-4.48 is not right for a model, as a phrase that can follow the model's name."""
    for model_type in _types(config):
        if not ARCHITECTURES.get(model_type, Architecture()).is_on_4_48:
            return f"has the architecture {model_type}"
    if str(config.get("transformers_version")).startswith("5.") or _hides_rope(config):
        return "was saved by transformers 5"
    return None


def _hides_rope(config: dict[str, Any]) -> bool:
    """Whether RoPE's settings are only where transformers 5 saves them. 4.48 would silently use its defaults."""
    parts = [each for each in (config, config.get("text_config")) if isinstance(each, dict)]
    return any(each.get("rope_parameters") and not each.keys() & {"rope_theta", "rotary_emb_base"} for each in parts)


def _types(config: dict[str, Any]) -> list[str]:
    text = config.get("text_config") if is_multimodal(config) else None
    text_type = text.get("model_type") if isinstance(text, dict) else None
    return [str(backbone_config(config).get("model_type")), *([str(text_type)] if text_type else [])]
