"""Has peft merge someone's adapter into its base model, as that is loaded. Every one of its tensors must be used.

Reference: models > Adapters

A LoRA adapter, ours or anyone's, can be a scorer or a `model.source`. Its base model is the one that it names, or else
`model.base=`. Scorewright's own adapters name a local base without its parent folders, so give that key.

peft merges the adapter as it loads, in fp32. It may use DoRA, rsLoRA, PiSSA or OLoRA, adapt or replace the embedding
and the LM head, and add tokens. Tied matrices are untied if it changes them differently. An adapter that no merged
weights can equal, or whose `lora_alpha` is 0, is refused.

Its own tokenizer is used if it has one. The files of both are hashed, and in the receipt the adapter's names start with
`applied_`. For an adapter that Scorewright made, the base must have the hashes that it was trained on. A folder that
also has a whole model's weights is read as that model, and its adapter is not applied again. A LoRA run that starts
from an adapter saves `model/` and no `adapter/`.
"""

import dataclasses
import re
import warnings
from typing import Any

import torch
from peft import LoraConfig, get_peft_model, set_peft_model_state_dict
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn

from core.architectures.scorer_layouts import ADAPTER_PREFIX, HEAD_NAMES
from core.base.errors import BadInput, listing
from trainer.models.accounting import LM_HEAD, is_tied, set_tied
from trainer.models.stacks.current import STACK
from trainer.models.weights import Weights, is_unread, merged_in_bf16

WRONG_BASE = (
    "Name its real base with model.base. If transformers 4.52 or later made it, try model.stack=transformers-5."
)
IGNORED = ("peft_version", "auto_mapping", "runtime_config", "qalora_group_size", "eva_config", "megatron_core")
"""Settings that describe the adapter, or how it started."""
UNMERGEABLE = ("megatron_config", "layer_replication", "alora_invocation_tokens", "arrow_config")
"""The first would import a module. With the others, no weights of the base's architecture compute the same."""
UNREPEATABLE_STARTS = ("pissa_niter", "loftq", "corda", "astra", "lora_ga")
"""These changed the base, by chance or by data. PiSSA and OLoRA change it too, but peft repeats that as it loads."""
WRAPPER = re.compile(r"\.(base_layer|original_module|token_adapter)(?=\.)")


@torch.no_grad()
def merge_adapter(module: Any, settings: dict[str, Any], saved: Weights, embedding_rows: int) -> Any:
    """`settings` is adapter_config.json, and `embedding_rows` the size of the embedding that it was trained with."""
    if is_resized := embedding_rows != len(module.get_input_embeddings().weight):
        _resize_embedding(module, embedding_rows)
    weights = _with_current_names(saved, module)
    if weights.keys() != saved.keys():  # then its targets have the old names too
        settings = settings | {"target_modules": sorted({_owner(name) for name in weights if ".lora_" in name})}
    if module.get_output_embeddings() is None:
        weights, settings = _without_lm_head(weights, settings, module, is_resized)
    config, was_tied = _lora_config(settings, module), _shares_embedding(module)
    _round_replacements(weights, module)
    try:
        with warnings.catch_warnings(action="ignore"):  # of ties, and of layers that are merged already
            adapted = get_peft_model(module, config, autocast_adapter_dtype=True)
            report = set_peft_model_state_dict(adapted, {ADAPTER_PREFIX + name: each for name, each in weights.items()})
            _refuse_unmatched(report, was_tied)
            for name, layer in module.named_modules():
                if isinstance(layer, BaseTunerLayer):
                    _merge_in_fp32(name, layer)
            merged = adapted.merge_and_unload().requires_grad_(True)
    except torch.OutOfMemoryError:
        raise
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise BadInput(
            f"the adapter cannot be loaded onto its base model: {str(error)[:400]}",
            WRONG_BASE,
            cause="adapter_does_not_load",
        ) from error
    vars(merged).pop("peft_config", None)
    if was_tied:
        _tie_if_equal(merged)
    return merged


def _lora_config(saved: dict[str, Any], module: Any) -> Any:
    known = {field.name for field in dataclasses.fields(LoraConfig)}
    if used := [key for key in UNMERGEABLE if saved.get(key)]:
        raise BadInput(
            f"the adapter uses {', '.join(used)}, so it cannot be merged into its base model.",
            "Use a plain LoRA adapter, or a whole model.",
            cause="unmergeable_adapter",
        )
    start = str(saved.get("init_lora_weights")).lower()
    if start.startswith(UNREPEATABLE_STARTS):
        raise BadInput(
            f"the adapter has init_lora_weights: {start}, which changed its base in a way that cannot be repeated.",
            "If model.base has the changed weights, set that key to true. Otherwise merge it where it was trained.",
            cause="unrepeatable_adapter",
        )
    if unknown := sorted(key for key, value in saved.items() if value and key not in (*known, *IGNORED)):
        raise BadInput(
            f"the adapter uses {', '.join(unknown)}, which this stack's peft cannot apply.",
            "Try model.stack=transformers-5, or merge the adapter with the peft that made it.",
            cause="unknown_adapter_setting",
        )
    if not all([saved.get("lora_alpha", 1), *(saved.get("alpha_pattern") or {}).values()]):
        raise BadInput(
            "the adapter has a lora_alpha or an alpha_pattern of 0, which multiplies what it learned by 0.",
            "Put the alpha that it was trained with in adapter_config.json.",
            cause="zero_alpha",
        )
    options = {key: value for key, value in saved.items() if key in known and key not in IGNORED}
    if start == "eva":  # it needs data
        options["init_lora_weights"] = True
    # A decoder's head was taken out of the weights, and an encoder's is loaded in place.
    whole = [name for name in saved.get("modules_to_save") or () if name not in HEAD_NAMES]
    return LoraConfig(**options | {"task_type": None, "modules_to_save": whole or None})


def _refuse_unmatched(report: Any, was_tied: bool) -> None:
    names = [name for name in report.missing_keys if ".lora_" in name]
    # With tied matrices, peft may save the embedding's trainable tokens a second time, as the LM head's.
    names += [name for name in report.unexpected_keys if not (was_tied and LM_HEAD.search(name) and "_delta" in name)]
    if unmatched := sorted(name.removeprefix(ADAPTER_PREFIX).replace(".default", "") for name in names):
        raise BadInput(
            f"these weights of the adapter do not match its base model:\n{listing(unmatched, 5)}",
            WRONG_BASE,
            cause="adapter_mismatch",
        )


def _merge_in_fp32(name: str, layer: Any) -> None:
    """Merges into an fp32 copy of one layer's weights, so that a weight which is tied to them stays as it is."""
    base = layer.get_base_layer()
    if any(getattr(layer, "lora_bias", {}).values()) and getattr(base, "bias", None) is None:
        raise BadInput(
            f"the adapter has lora_bias, and the base model's {name} has no bias to merge it into.",
            "Train it without lora_bias, or only on layers that have a bias.",
            cause="no_bias_to_merge",
        )
    before = dict(base.named_parameters(recurse=False))
    if any(map(is_unread, before.values())):  # its merged values will come from another rank
        layer.merged_adapters.extend(layer.active_adapters)
        return
    for key, weight in before.items():
        setattr(base, key, nn.Parameter(weight.to(torch.float32, copy=True)))
    layer.merge()
    for key, weight in before.items():
        getattr(base, key).data = _rounded_like(weight, getattr(base, key).data)


def _round_replacements(weights: Weights, module: Any) -> None:
    """Rounds the tensors that replace one of the base's whole, as peft would round them to the nearest."""
    own = module.state_dict()
    for name, tensor in weights.items():
        base = own.get(WRAPPER.sub("", name))
        if base is not None and base.shape == tensor.shape and base.dtype == torch.bfloat16 != tensor.dtype:
            weights[name] = _rounded_like(base, tensor.to(base.device, torch.float32)).cpu()


def _rounded_like(base: torch.Tensor, changed: torch.Tensor) -> torch.Tensor:
    return merged_in_bf16(base, changed) if base.dtype == torch.bfloat16 else changed.to(base.dtype)


def _resize_embedding(module: Any, rows: int) -> None:
    """New rows start as the mean of the others, as in `AutoPeftModel`. The adapter replaces those that it trained."""
    old = len(module.get_input_embeddings().weight)
    module.resize_token_embeddings(rows, mean_resizing=False)
    for layer in filter(None, (module.get_input_embeddings(), module.get_output_embeddings())):
        for parameter in layer.parameters():
            parameter[old:] = parameter[:old].mean(0)


def _shares_embedding(module: Any) -> bool:
    head = module.get_output_embeddings()
    return head is not None and head.weight is module.get_input_embeddings().weight


def _tie_if_equal(module: Any) -> None:
    """An adapter may change one of two tied matrices, or each in its own way. The config must say what is so."""
    head, embedding = module.get_output_embeddings(), module.get_input_embeddings()
    is_equal = head.weight.equal(embedding.weight)
    head.weight = embedding.weight if is_equal else head.weight
    set_tied(module.config, is_equal)
    STACK.refresh_ties(module)


def _without_lm_head(
    weights: Weights, settings: dict[str, Any], module: Any, is_resized: bool
) -> tuple[Weights, dict[str, Any]]:
    """A classifier has no use for changes to the LM head, unless it has the new rows of a tied embedding."""
    kept = {name: each for name, each in weights.items() if not LM_HEAD.search(name)}
    embedding = next(name for name, each in module.named_modules() if each is module.get_input_embeddings())
    has_embedding = any(WRAPPER.sub("", name) == f"{embedding}.weight" for name in kept)
    for name in weights.keys() - kept.keys():
        if is_resized and is_tied(module.config) and name.endswith(".base_layer.weight") and not has_embedding:
            kept[f"{embedding}.weight"] = weights[name]
    if isinstance(tokens := settings.get("trainable_token_indices"), dict):
        tokens = {name: each for name, each in tokens.items() if not LM_HEAD.search(f"{name}.")} or None
    return kept, settings | {"trainable_token_indices": tokens, "ensure_weight_tying": False}


def _with_current_names(weights: Weights, module: Any) -> Weights:
    """Renames the weights of modules that transformers has moved since the adapter was saved, as in Qwen2-VL."""
    modules, rename = dict(module.named_modules()), STACK.renamer(module)
    renamed = {}
    for name, tensor in weights.items():
        current = rename(name)
        renamed[current if _owner(name) not in modules and _owner(current) in modules else name] = tensor
    return renamed


def _owner(name: str) -> str:
    """Returns the name of the base model's module that one of an adapter's weights belongs to."""
    name = WRAPPER.sub("", name)
    return name.partition(".lora_")[0] if ".lora_" in name else name.rpartition(".")[0]
