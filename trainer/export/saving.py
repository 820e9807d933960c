"""Writes the files of a model or of its adapter, and has them proved. A sharded model is written a part at a time."""

import copy
import gc
import json
import re
from collections.abc import Container, Iterator
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from core.architectures.scorer_layouts import HEAD_FILE
from core.recipe.schema import ModelSection
from core.rows.balancing import fill_in_order
from trainer.engine.holding import OUTER, whole_shape
from trainer.export.proof import ExportProof, samples_of
from trainer.export.settings_files import save_config, save_generation_config, save_processor, with_unused_pad_token
from trainer.models.accounting import set_tied
from trainer.models.networks import Model, Network, Policy
from trainer.models.stacks.current import STACK
from trainer.models.weights import Weights, read_file

PART_ELEMENTS = 2**26
"""Small layers are written together, up to this many parameters."""
WEIGHTS = "model.safetensors"


def parts_of(model: Model[Network], is_in_parts: bool) -> Iterator[set[torch.Tensor]]:
    """Yields the model's tensors, and holds each part's while it is the current one. The first has the outer ones."""
    units = model.units
    sizes = [sum(whole_shape(each).numel() for each in unit) for unit in units]
    for numbers in fill_in_order(sizes, PART_ELEMENTS if is_in_parts else sum(sizes)):
        with ExitStack() as held:
            for number in numbers:
                held.enter_context(model.network.holder.holding(number))
            buffers = model.module.buffers() if OUTER in numbers else ()
            yield {*buffers, *(each for number in numbers for each in units[number])}


def save_model(proof: ExportProof, folder: Path, dtype: torch.dtype, is_in_parts: bool = False) -> None:
    """Saves the whole model, with any adapters merged in, so that plain transformers loads it, and proves that it does.

    A scorer is saved as a sequence classifier if it was loaded as one, as most text models are. Any other is saved as
    its language model's class, with the head in a file beside it. A head with a bias is always in that file too.
    """
    pretrained, model = proof.pretrained, proof.model
    module, config, processor = model.module, copy.deepcopy(model.module.config), pretrained.processor
    needs_pad_token = hasattr(module, "score") and not pretrained.is_multimodal
    processor = with_unused_pad_token(processor) if needs_pad_token else processor
    save_processor(pretrained, processor, folder)
    _save_head(model, folder)
    samples, files = Weights(), list[Path]()
    for held in parts_of(model, is_in_parts):
        weights = _base_weights(model, dtype, held)
        if model.has_adapters:
            from trainer.models.adapters import adapts_lm_head, merge_into  # peft takes a second to import

            merge_into(weights, module)
            if adapts_lm_head(module):
                set_tied(config, False)
        if needs_pad_token and module.get_input_embeddings().weight in held:
            vocabulary = _extend_embedding(module, weights, processor.pad_token_id + 1)
            config.get_text_config().update({"pad_token_id": processor.pad_token_id, "vocab_size": vocabulary})
        samples |= samples_of(weights)
        STACK.save_weights(module, weights, folder)
        del weights
        for path in sorted(folder.glob("model*.safetensors")) if is_in_parts else ():
            files.append(path.rename(folder / f"part-{len(files)}"))
    if is_in_parts:
        _name_as_shards(files, folder)
    STACK.set_dtype(config, dtype)
    config.architectures = [type(module).__name__]
    save_config(pretrained, config, folder)
    if module.can_generate():
        save_generation_config(pretrained, folder, isinstance(model.network, Policy))
    proof.check_model(folder, samples)


def _name_as_shards(files: list[Path], folder: Path) -> None:
    """Names and lists the files as transformers does those of one save."""
    index = folder / f"{WEIGHTS}.index.json"
    index.unlink(missing_ok=True)
    if len(files) == 1:
        files[0].rename(folder / WEIGHTS)
        return
    places, size = dict[str, str](), 0
    for number, path in enumerate(files, start=1):
        shard = path.rename(folder / f"model-{number:05}-of-{len(files):05}.safetensors")
        with safe_open(shard, "pt") as file:
            places |= dict.fromkeys(file.keys(), shard.name)
            size += sum(file.get_tensor(name).nbytes for name in file.keys())  # noqa: SIM118 - not a dict
    content = {"metadata": {"total_size": size}, "weight_map": places}
    index.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n")


def save_adapter(proof: ExportProof, folder: Path, base: ModelSection, is_in_parts: bool = False) -> None:
    """Saves the LoRA adapter in peft's layout, with the tokenizer or processor that it needs."""
    from trainer.models.adapters import write_adapter

    pretrained, model = proof.pretrained, proof.model
    save_processor(pretrained, pretrained.processor, folder)
    _save_head(model, folder)
    if isinstance(model.network, Policy):
        save_generation_config(pretrained, folder, is_policy=True)
    is_generic = model.has_separate_head or (pretrained.is_multimodal and isinstance(model.network, Policy))
    task = None if is_generic else "CAUSAL_LM" if isinstance(model.network, Policy) else "SEQ_CLS"
    heads = [*model.network.backbone.head_layers()]
    weights = write_adapter(model.module, parts_of(model, is_in_parts), folder, base.source, base.revision, task, heads)
    # On NFS, a folder cannot be removed while one of its files is still mapped. The run's work folder goes later.
    with TemporaryDirectory(dir=folder.parent, ignore_cleanup_errors=True) as scratch:
        proof.check_adapter(
            folder, _all_base_weights(model, Path(scratch) if is_in_parts else None), samples_of(weights)
        )
        gc.collect()  # so that the files' room is free for the model


def _all_base_weights(model: Model[Network], scratch: Path | None) -> Weights:
    weights = Weights()
    for index, held in enumerate(parts_of(model, scratch is not None)):
        part = _base_weights(model, model.module.dtype, held)
        weights |= _through_file(part, scratch / f"{index}.safetensors") if scratch else part
    return weights


def _through_file(weights: Weights, path: Path) -> Weights:
    """Returns the same weights, mapped from a file so that they take no memory. Tied ones stay tied."""
    names = {tensor: name for name, tensor in weights.items()}
    save_file({name: tensor.contiguous() for tensor, name in names.items()}, path)
    mapped = read_file(path)
    return {name: mapped[names[tensor]] for name, tensor in weights.items()}


def _save_head(model: Model[Network], folder: Path) -> None:
    if model.has_separate_head or model.bias:
        bias = {"bias": torch.tensor([model.bias])} if model.bias else {}
        with model.network.holder.holding(OUTER):
            save_file({"weight": model.network.head.weight.detach().to("cpu", copy=True), **bias}, folder / HEAD_FILE)


def _extend_embedding(module: Any, weights: Weights, rows: int) -> int:
    """Pads the input embedding in `weights` with zeros to at least this many rows, and returns its size."""
    embedding = module.get_input_embeddings().weight
    name = next(name for name, parameter in module.named_parameters() if parameter is embedding)
    weights[name] = torch.nn.functional.pad(weights[name], (0, 0, 0, max(0, rows - len(embedding))))
    return len(weights[name])


def _base_weights(model: Model[Network], dtype: torch.dtype, held: Container[torch.Tensor]) -> Weights:
    """Returns those of `held` in host memory, as a model with no adapters and no quantization has them."""
    # Copy them one by one. They are views of ZeRO's flat buffers, which transformers would clone on the GPU.
    module, copies, weights = model.module, dict[int, torch.Tensor](), {}
    for name, tensor in module.state_dict(keep_vars=True).items():
        # Keys that continue after ".weight." hold a quantized weight's scales.
        if re.search(r"\.lora_|\.weight\.", name) or tensor not in held:
            continue
        if tensor.data_ptr() not in copies:
            owner = module.get_submodule(name.rpartition(".")[0])
            is_quantized = name.endswith(".weight") and hasattr(owner.weight, "quant_state")
            plain = _dequantized(owner) if is_quantized else tensor.detach()
            copies[tensor.data_ptr()] = plain.to("cpu", dtype if plain.dtype == module.dtype else None, copy=True)
        weights[name.replace(".base_layer.", ".")] = copies[tensor.data_ptr()]
    return weights


def _dequantized(linear: Any) -> torch.Tensor:
    from trainer.models.quantization import dequantized_weight  # bitsandbytes takes a second to import

    return dequantized_weight(linear)
