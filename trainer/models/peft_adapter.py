"""Merges someone's PEFT adapter into its base model, as that is loaded."""

import dataclasses
import tempfile
from pathlib import Path
from typing import Any

from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file

from core.architectures.scorer_layouts import ADAPTER_CONFIG, APPLIED, PEFT_FILES
from core.base.documents import read_json_object
from core.base.errors import BadInput, listing
from trainer.models.stacks.current import STACK
from trainer.models.weights import Weights, read_file

PREFIX = "base_model.model."
WRONG_BASE = (
    "Name its real base with model.base. If transformers 4.52 or later made it, try model.stack=transformers-5."
)
DESCRIPTIVE = ("peft_version", "auto_mapping", "runtime_config", "qalora_group_size")


def merge_adapter(module: Any, folder: Path) -> tuple[Any, set[str]]:
    """Returns the merged model, and the names of the weights that the adapter replaced whole."""
    settings = read_json_object(folder / ADAPTER_CONFIG)
    saved = read_file(next(path for name in PEFT_FILES[1:] if (path := folder / (APPLIED + name)).exists()))
    weights = _with_current_names(saved, module)
    if weights.keys() != saved.keys():  # then its targets have the old names too
        settings["target_modules"] = sorted({_owner(name) for name in weights if ".lora_" in name})
    config = _lora_config(settings)
    with tempfile.TemporaryDirectory() as scratch:  # peft checks the weights only if it reads them from a folder
        save_file({name: each.clone() for name, each in weights.items()}, Path(scratch, PEFT_FILES[1]))
        try:
            adapted = get_peft_model(module, config, autocast_adapter_dtype=True)
            report = adapted.load_adapter(scratch, "default", torch_device="cpu")
        except (KeyError, ValueError, RuntimeError) as error:
            raise BadInput(
                f"the adapter cannot be loaded onto its base model: {str(error)[:400]}", WRONG_BASE
            ) from error
    # A scorer has no LM head, and so no use for changes to it.
    unexpected = [name for name in report.unexpected_keys if ".lm_head." not in name]
    if unmatched := sorted([*report.missing_keys, *unexpected]):
        raise BadInput(
            f"these weights of the adapter do not match its base model:\n{listing(unmatched, 5)}", WRONG_BASE
        )
    merged = adapted.merge_and_unload().requires_grad_(True)
    vars(merged).pop("peft_config", None)
    return merged, {name.removeprefix(PREFIX) for name in weights}


def _with_current_names(weights: Weights, module: Any) -> Weights:
    """Renames the weights of modules that transformers has moved since the adapter was saved, as in Qwen2-VL."""
    modules, rename = dict(module.named_modules()), STACK.renamer(module)
    renamed = {}
    for name, tensor in weights.items():
        current = PREFIX + rename(name.removeprefix(PREFIX))
        renamed[current if _owner(name) not in modules and _owner(current) in modules else name] = tensor
    return renamed


def _owner(weight_name: str) -> str:
    """Returns the name of the base model's module that one of an adapter's weights belongs to."""
    name = weight_name.removeprefix(PREFIX)
    return name.partition(".lora_")[0] if ".lora_" in name else name.rpartition(".")[0].removesuffix(".base_layer")


def _lora_config(saved: dict[str, Any]) -> Any:
    known = {field.name for field in dataclasses.fields(LoraConfig)} - {"megatron_config"}  # that would import a module
    if unknown := sorted(key for key, value in saved.items() if value and key not in (*known, *DESCRIPTIVE)):
        raise BadInput(
            f"the adapter uses {', '.join(unknown)}, which this stack's peft cannot apply.",
            "Try model.stack=transformers-5, or merge the adapter with the peft that made it.",
        )
    options = {key: value for key, value in saved.items() if key in known and key not in DESCRIPTIVE}
    task = "SEQ_CLS" if saved.get("task_type") == "SEQ_CLS" else None  # the others only add ways to generate
    return LoraConfig(**options | {"task_type": task})
