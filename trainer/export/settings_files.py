"""Writes all of an export but its weights: the config, the generation settings, and the tokenizer or processor.

It needs no torch, so that the prepare stage can try it before a GPU is taken.
"""

import copy
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers import AutoConfig, GenerationConfig

from core.architectures.scorer_layouts import head_settings
from core.base.documents import read_json_object
from core.base.errors import BadInput
from trainer.models.pretrained import Pretrained
from trainer.models.probe_inputs import ExportDiffers, plain_inputs, probe_rows
from trainer.models.stacks.base import LOCAL_ONLY
from trainer.models.stacks.current import STACK

SPARE_PAD = "<|scorewright_pad|>"
GENERATION_CONFIG = "generation_config.json"


def try_export(pretrained: Pretrained, is_policy: bool, scratch: Path) -> None:
    """Writes these files as an export will, and reads them back as its user will."""
    is_encoder = pretrained.architecture.is_encoder
    is_classifier = not (is_policy or pretrained.is_multimodal or is_encoder)
    try:
        with tempfile.TemporaryDirectory(dir=scratch) as temporary:
            folder, processor = Path(temporary), pretrained.processor
            save_processor(pretrained, with_unused_pad_token(processor) if is_classifier else processor, folder)
            save_config(pretrained, pretrained.config, folder)
            if not is_encoder:
                save_generation_config(pretrained, folder, is_policy)
                GenerationConfig.from_pretrained(folder)
            plain_inputs(pretrained, folder, probe_rows(pretrained, is_policy), "np")
    except (BadInput, OSError):
        raise
    except Exception as error:  # transformers and a chat template may raise anything
        raise BadInput(
            f"a model trained from {pretrained.settings.source} could not be exported: {error}",
            "Correct that in a copy of its config.json, generation_config.json, tokenizer or chat template.",
            cause="cannot_export",
        ) from error


def save_config(pretrained: Pretrained, config: Any, folder: Path) -> None:
    """Checks that transformers reads each setting back as it is."""
    config = copy.deepcopy(config)
    config.update({"name_or_path": ""})
    vars(config).pop("auto_map", None)
    vars(config).pop("_attn_implementation_autoset", None)  # with this, transformers 4 would not choose a kernel
    settings = json.loads(config.to_json_string())
    saved = pretrained.saved_config
    base = {key: value for key, value in saved.items() if key not in head_settings(saved)}
    _write(folder / "config.json", STACK.portable_config(settings, base), sort_keys=True)
    loaded = AutoConfig.from_pretrained(folder, **LOCAL_ONLY)
    if changed := list(_changed_settings(settings, json.loads(loaded.to_json_string(use_diff=False)))):
        raise ExportDiffers(f"its config.json is read with another {', '.join(changed)}.", cause="other_config")


def _changed_settings(settings: dict[str, Any], loaded: dict[str, Any]) -> Iterator[str]:
    for key, value in settings.items():
        if isinstance(value, dict) and isinstance(loaded.get(key), dict):
            yield from (f"{key}.{each}" for each in _changed_settings(value, loaded[key]))
        elif not key.startswith("_") and loaded.get(key, value) != value:
            yield key


def save_generation_config(pretrained: Pretrained, folder: Path, is_policy: bool) -> None:
    """Keeps the base model's settings as they are. transformers reads some mixes of them that it refuses to write."""
    if (path := pretrained.folder / GENERATION_CONFIG).exists():
        settings = read_json_object(path)
    else:
        settings = json.loads(GenerationConfig.from_model_config(pretrained.config).to_json_string())
    if (settings.get("pad_token_id") or 0) < 0:  # as in the first LLaMAs. `generate` would pad a batch with it
        del settings["pad_token_id"]
    named = settings.get("eos_token_id")
    named = named if isinstance(named, list) else [] if named is None else [named]
    if is_policy and (others := sorted(pretrained.stop_tokens - {*named})):
        settings.pop("_from_model_config", None)  # with this, transformers may rebuild the settings from config.json
        settings["eos_token_id"] = [*others, *named]
    _write(folder / GENERATION_CONFIG, settings, sort_keys=True)


def save_processor(pretrained: Pretrained, processor: Any, folder: Path) -> None:
    """Saves a processor with the generic tokenizer class, which loads tokenizer.json unchanged in every version.

    Given a model's own class, transformers 5 rebuilds the tokenizer, and SmolLM2's then splits numbers differently.
    """
    STACK.save_processor(processor, folder)
    path = folder / "tokenizer_config.json"
    inputs = ["input_ids", "attention_mask", *([] if pretrained.chat.segment_separator is None else ["token_type_ids"])]
    _write(path, read_json_object(path) | {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": inputs})


def with_unused_pad_token(original: Any) -> Any:
    """Returns a copy whose pad token is in no conversation: transformers 4.48 scores the token before the first pad."""
    tokenizer = copy.deepcopy(original)
    tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = "right"
    turns = [{"role": role, "content": "text"} for role in ("user", "assistant") * 2]
    taken = {*tokenizer.apply_chat_template(turns, return_dict=False), tokenizer.eos_token_id, tokenizer.bos_token_id}
    if tokenizer.pad_token_id in (None, tokenizer.unk_token_id, *taken):
        tokenizer.add_special_tokens({"pad_token": SPARE_PAD})
    return tokenizer


def _write(path: Path, settings: dict[str, Any], sort_keys: bool = False) -> None:
    path.write_text(json.dumps(settings, indent=2, sort_keys=sort_keys) + "\n")
