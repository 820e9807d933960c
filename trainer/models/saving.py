"""Saves weights and tokenizers so that plain transformers and peft load them.

A text scorer is saved as `AutoModelForSequenceClassification`. A multimodal one is saved as its base class, with the
head in a file beside it.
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
from trainer.models.networks import Network, Policy, Scorer
from trainer.models.pretrained import Pretrained
from trainer.models.weights import Weights

SPARE_PAD = "<|scorewright_pad|>"


def save_model(pretrained: Pretrained, model: Model[Network], folder: Path) -> None:
    """Saves the whole model, with any adapters merged in."""
    weights = _weights_on_cpu(model.module)
    if model.has_adapters:
        from trainer.models.adapters import merged  # peft takes a second to import

        weights = merged(model.module, weights)
    changes: dict[str, object] = {"name_or_path": ""}
    if pretrained.is_multimodal or isinstance(model.network, Policy):
        _save_processor_and_head(pretrained, model.network, folder)
    else:
        tokenizer = _with_unused_pad_token(pretrained.processor)
        _save_processor(tokenizer, folder)
        vocabulary = _extend_embedding(model.module, weights, tokenizer.pad_token_id + 1)
        changes |= {"pad_token_id": tokenizer.pad_token_id, "vocab_size": vocabulary}
    model.module.save_pretrained(folder, state_dict=weights)
    config = copy.deepcopy(model.module.config)
    config.update(changes)
    vars(config).pop("auto_map", None)
    config.save_pretrained(folder)


def save_adapter(pretrained: Pretrained, model: Model[Network], folder: Path, base: ModelSection) -> None:
    """Saves the LoRA adapter in peft's layout, with the tokenizer or processor that it needs."""
    from trainer.models.adapters import write_adapter

    _save_processor_and_head(pretrained, model.network, folder)
    task = None if pretrained.is_multimodal else "CAUSAL_LM" if isinstance(model.network, Policy) else "SEQ_CLS"
    write_adapter(model.module, folder, base.source, base.revision, task)


def _save_processor_and_head(pretrained: Pretrained, network: Network, folder: Path) -> None:
    _save_processor(pretrained.processor, folder)
    if pretrained.is_multimodal and isinstance(network, Scorer):
        save_file({"weight": network.head.weight.detach().to("cpu", copy=True)}, folder / HEAD_FILE)


def _save_processor(processor: Any, folder: Path) -> None:
    """Saves a processor with the generic tokenizer class, which loads tokenizer.json unchanged in every version.

    Given a model's own class, transformers 5 rebuilds the tokenizer, and SmolLM2's then splits numbers differently.
    """
    processor.save_pretrained(folder)
    path = folder / "tokenizer_config.json"
    generic = {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": ["input_ids", "attention_mask"]}
    path.write_text(json.dumps(json.loads(path.read_bytes()) | generic, indent=2) + "\n")


def _with_unused_pad_token(original: Any) -> Any:
    """Returns a copy whose pad token is in no conversation: transformers 4.48 scores the token before the first pad."""
    tokenizer = copy.deepcopy(original)
    tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = "right"
    turns = [{"role": role, "content": "text"} for role in ("user", "assistant") * 2]
    taken = {*tokenizer.apply_chat_template(turns), tokenizer.eos_token_id, tokenizer.bos_token_id}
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
