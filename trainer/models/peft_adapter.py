"""Merges someone's PEFT adapter into its base model, as that is loaded."""

import dataclasses
import tempfile
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

from peft import LoraConfig, get_peft_model
from peft.utils import load_peft_weights
from safetensors import SafetensorError

from core.architectures.scorer_layouts import ADAPTER_CONFIG, APPLIED, PEFT_FILES
from core.base.documents import read_json_object
from core.base.errors import BadInput, listing

WRONG_BASE = (
    "Name its real base with model.base. If transformers 4.52 or later made it, try model.stack=transformers-5."
)
DESCRIPTIVE = ("peft_version", "auto_mapping", "runtime_config", "qalora_group_size")


def merge_adapter(module: Any, folder: Path) -> tuple[Any, set[str]]:
    """Returns the merged model, and the names of the weights that the adapter replaced whole."""
    config = _lora_config(read_json_object(folder / ADAPTER_CONFIG))
    with tempfile.TemporaryDirectory() as scratch:
        for name in PEFT_FILES:  # under the names that peft looks for
            if (path := folder / (APPLIED + name)).exists():
                Path(scratch, name).symlink_to(path.absolute())
        try:
            adapted = get_peft_model(module, config, autocast_adapter_dtype=True)
            report = adapted.load_adapter(scratch, "default", torch_device="cpu")
            saved = {name.removeprefix("base_model.model.") for name in load_peft_weights(scratch, "cpu")}
        except (KeyError, ValueError, RuntimeError, SafetensorError, UnpicklingError) as error:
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
    return merged, saved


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
