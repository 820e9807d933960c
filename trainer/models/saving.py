"""Saves weights and tokenizers so that plain transformers and peft load them.

A scorer is saved as `AutoModelForSequenceClassification` if it was loaded as one, as most text models are. Any other is
saved as its language model's class, with the head in a file beside it. A head with a bias is always in that file too.
"""

import copy
import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from core.architectures.scorer_layouts import HEAD_FILE
from core.recipe.schema import ModelSection
from trainer.models.model import Model
from trainer.models.networks import Network, Policy
from trainer.models.pretrained import Pretrained
from trainer.models.weights import Weights

MAX_SHARD = "5GB"
SPARE_PAD = "<|scorewright_pad|>"


def save_model(pretrained: Pretrained, model: Model[Network], folder: Path) -> None:
    """Saves the whole model, with any adapters merged in."""
    weights = _weights_on_cpu(model.module)
    if model.has_adapters:
        from trainer.models.adapters import merged  # peft takes a second to import

        weights = merged(model.module, weights)
    text_changes: dict[str, object] = {}
    if hasattr(model.module, "score") and not pretrained.is_multimodal:
        tokenizer = _with_unused_pad_token(pretrained.processor)
        _save_processor(pretrained, tokenizer, folder)
        vocabulary = _extend_embedding(model.module, weights, tokenizer.pad_token_id + 1)
        text_changes = {"pad_token_id": tokenizer.pad_token_id, "vocab_size": vocabulary}
    else:
        _save_processor(pretrained, pretrained.processor, folder)
    _save_head(model, folder)
    model.module.save_pretrained(folder, state_dict=weights, max_shard_size=MAX_SHARD)
    config = copy.deepcopy(model.module.config)
    config.update({"name_or_path": ""})
    config.get_text_config().update(text_changes)
    vars(config).pop("auto_map", None)
    config.save_pretrained(folder)
    if isinstance(model.network, Policy):
        _stop_at(pretrained.chat.turn_end, folder / "generation_config.json")


def save_adapter(pretrained: Pretrained, model: Model[Network], folder: Path, base: ModelSection) -> None:
    """Saves the LoRA adapter in peft's layout, with the tokenizer or processor that it needs."""
    from trainer.models.adapters import write_adapter

    _save_processor(pretrained, pretrained.processor, folder)
    _save_head(model, folder)
    is_generic = model.has_separate_head or (pretrained.is_multimodal and isinstance(model.network, Policy))
    task = None if is_generic else "CAUSAL_LM" if isinstance(model.network, Policy) else "SEQ_CLS"
    write_adapter(model.module, folder, base.source, base.revision, task, [*model.network.backbone.head_layers()])


def _stop_at(token: int | None, path: Path) -> None:
    """Adds a token to those that end generation. A base model's EOS is often not what closes a turn."""
    settings = json.loads(path.read_bytes())
    stops = settings.get("eos_token_id")
    stops = stops if isinstance(stops, list) else [] if stops is None else [stops]
    if token is not None and token not in stops:
        # With this flag, transformers may rebuild the settings from config.json.
        settings = {key: value for key, value in settings.items() if key != "_from_model_config"}
        path.write_text(json.dumps(settings | {"eos_token_id": [token, *stops]}, indent=2) + "\n")


def _save_head(model: Model[Network], folder: Path) -> None:
    if model.has_separate_head or model.bias:
        bias = {"bias": torch.tensor([model.bias])} if model.bias else {}
        save_file({"weight": model.network.head.weight.detach().to("cpu", copy=True), **bias}, folder / HEAD_FILE)


def _save_processor(pretrained: Pretrained, processor: Any, folder: Path) -> None:
    """Saves a processor with the generic tokenizer class, which loads tokenizer.json unchanged in every version.

    Given a model's own class, transformers 5 rebuilds the tokenizer, and SmolLM2's then splits numbers differently.
    """
    processor.save_pretrained(folder)
    path = folder / "tokenizer_config.json"
    inputs = ["input_ids", "attention_mask", *([] if pretrained.chat.segment_separator is None else ["token_type_ids"])]
    generic = {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": inputs}
    path.write_text(json.dumps(json.loads(path.read_bytes()) | generic, indent=2) + "\n")


def _with_unused_pad_token(original: Any) -> Any:
    """Returns a copy whose pad token is in no conversation: transformers 4.48 scores the token before the first pad."""
    tokenizer = copy.deepcopy(original)
    tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = "right"
    turns = [{"role": role, "content": "text"} for role in ("user", "assistant") * 2]
    taken = {*tokenizer.apply_chat_template(turns, return_dict=False), tokenizer.eos_token_id, tokenizer.bos_token_id}
    if tokenizer.pad_token_id in (None, tokenizer.unk_token_id, *taken):
        tokenizer.add_special_tokens({"pad_token": SPARE_PAD})
    return tokenizer


def _extend_embedding(module: Any, weights: Weights, rows: int) -> int:
    """Pads the input embedding in `weights` with zeros to at least this many rows, and returns its size."""
    embedding = module.get_input_embeddings().weight
    name = next(name for name, parameter in module.named_parameters() if parameter is embedding)
    weights[name] = torch.nn.functional.pad(weights[name], (0, 0, 0, max(0, rows - len(embedding))))
    return len(weights[name])


def _weights_on_cpu(model: Any) -> Weights:
    # Copy them one by one. They are views of ZeRO's flat buffers, which transformers would clone on the GPU.
    copies: dict[int, torch.Tensor] = {}
    weights = {}
    for name, tensor in model.state_dict().items():
        if tensor.data_ptr() not in copies:
            copies[tensor.data_ptr()] = tensor.detach().to("cpu", copy=True)
        weights[name] = copies[tensor.data_ptr()]
    return weights
