"""The transformers-5 stack, which takes any causal language model, and so has to prove each."""

import copy
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    apply_renamings,
    convert_and_load_state_dict_in_model,
    dot_natural_key,
    rename_source_key,
)
from transformers.initialization import no_init_weights
from transformers.modeling_utils import LoadStateDictConfig

from core.base.errors import BadInput
from trainer.models.stacks.base import LOCAL_ONLY, StackApi
from trainer.models.stacks.portability import RENAMED_TYPES, make_processor_portable, portable_config

transformers.logging.disable_progress_bar()


class Transformers5(StackApi):
    name = "transformers-5"
    dtype_option = "dtype"
    slow_image_option = 'backend="pil"'

    def language_model_class(self, config: Any) -> Any:
        if self.vision_family(config):
            return transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
        try:
            return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        except (KeyError, ValueError) as error:  # the latter if it lists the type, and cannot find the class
            raise BadInput(
                f"transformers has no causal language model of the type {config.model_type}.",
                "docs/reference/models.md lists the types that are tested.",
                cause="unknown_architecture",
            ) from error

    def classifier_class(self, config: Any) -> Any:
        found = transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING.get(type(config), None)
        head = found and getattr(self.empty_model(found, config), "score", None)
        return found if isinstance(head, nn.Linear) and head.bias is None else None

    def open_tokenizer(self, folder: Path, config: Any) -> Any:
        return _as_saved(transformers.AutoTokenizer.from_pretrained(folder, config=config, **LOCAL_ONLY), folder)

    def open_processor(self, folder: Path) -> Any:
        processor = self.open_plain_processor(folder)
        if hasattr(processor, "image_processor"):
            _as_saved(processor.tokenizer, folder)
        return processor

    def open_plain_processor(self, folder: Path) -> Any:
        processor = transformers.AutoProcessor.from_pretrained(folder, **LOCAL_ONLY)
        if hasattr(processor, "image_processor"):
            # Pillow resizes as on the other stack. torchvision, the default, gives other pixels.
            images = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil", **LOCAL_ONLY)
            processor.image_processor = images
        return processor

    def save_processor(self, processor: Any, folder: Path) -> None:
        processor.save_pretrained(folder)
        make_processor_portable(folder)

    def save_weights(self, module: Any, weights: dict[str, torch.Tensor], folder: Path) -> None:
        if module.config.model_type in RENAMED_TYPES:  # by default, only the names that the base model had are restored
            module = copy.copy(module)
            module._weight_conversions = get_model_conversion_mapping(module, add_legacy=False)
        super().save_weights(module, weights, folder)

    def portable_config(self, config: dict[str, Any], base: dict[str, Any]) -> dict[str, Any]:
        return portable_config(config, base)

    def length_limits(self, text_config: Any) -> list[int]:
        return []

    def without_initialization(self) -> AbstractContextManager[None]:
        context: AbstractContextManager[None] = no_init_weights()
        return context

    def set_attention(self, language_model: Any, name: str, attention: Callable[..., Any]) -> None:
        transformers.AttentionInterface.register(name, attention)
        language_model.set_attn_implementation(name)
        if language_model.config._attn_implementation != name:
            raise NotImplementedError("its attention cannot be replaced")

    def arguments_for_attention(self, packed_rows: object) -> dict[str, Any]:
        return {"packed_rows": packed_rows}

    def use_fused_attention(self, tower: nn.Module) -> None:
        """They all do by default."""

    def places_of(self, names: Iterable[str], model: Any, own: dict[str, Any]) -> dict[str, tuple[str, bool]]:
        (renamings, converters), places = _by_kind(get_model_conversion_mapping(model)), {}
        for name in sorted(names, key=dot_natural_key):
            target, converter = rename_source_key(name, renamings, converters, model.base_model_prefix, own)
            places[name] = (name, False) if target not in own and name in own else (target, converter is not None)
        return places

    def join(self, outline: Any, saved: dict[str, torch.Tensor], target: str) -> torch.Tensor | None:
        owner, _, name = target.rpartition(".")
        empty, changes = outline.get_parameter(target), get_model_conversion_mapping(outline)
        settings = LoadStateDictConfig(dtype=next(iter(saved.values())).dtype, weight_mapping=changes)
        convert_and_load_state_dict_in_model(outline, dict(saved), settings)
        joined: torch.Tensor = outline.get_parameter(target).data
        setattr(outline.get_submodule(owner), name, empty)
        return None if joined.is_meta else joined

    def record_joins(self, model: Any, names: Iterable[str]) -> None:
        if names := list(names):
            changes = get_model_conversion_mapping(model, add_legacy=False)
            renamings, converters = _by_kind(changes)
            for name in names:
                rename_source_key(name, renamings, converters)
            known = model._weight_conversions
            patterns = [each.source_patterns for each in known]
            known += [each for each in changes if each.was_used() and each.source_patterns not in patterns]

    def refresh_ties(self, model: Any) -> None:
        model.all_tied_weights_keys = model.get_expanded_tied_weights_keys(all_submodels=True)

    def config_to_load(self, config: Any) -> Any:
        text = config.get_text_config()
        return text if text is not config and self.language_model_class(config).config_class is type(text) else config

    def renamer(self, module: Any) -> Callable[[str], str]:
        renamings = [each for each in get_model_conversion_mapping(module) if isinstance(each, WeightRenaming)]
        return lambda name: str(apply_renamings(name, renamings))

    def empty_model(self, model_class: Any, config: Any) -> Any:
        config = copy.deepcopy(config)  # a model writes its choice of attention there
        config._attn_implementation = _own_attention(config)
        return super().empty_model(model_class, config)

    def loading_options(self, config: Any, dtype: torch.dtype) -> dict[str, Any]:
        return super().loading_options(config, dtype) | {"attn_implementation": _own_attention(config)}


def _by_kind(changes: list[Any]) -> list[list[Any]]:
    return [[each for each in changes if isinstance(each, kind)] for kind in (WeightRenaming, WeightConverter)]


def _own_attention(config: Any) -> str | None:
    """Returns the attention to load a model with, or None for transformers' choice. SDPA cannot cap its logits."""
    return "eager" if getattr(config.get_text_config(), "attn_logit_softcapping", None) else None


def _as_saved(tokenizer: Any, folder: Path) -> Any:
    """Makes a tokenizer split text as its tokenizer.json says.

    transformers 5 rebuilds those steps from the tokenizer's class, and SmolLM2's then splits numbers differently.
    """
    if (path := folder / "tokenizer.json").exists() and tokenizer.is_fast:
        saved = Tokenizer.from_file(str(path))
        for step in ("normalizer", "pre_tokenizer", "model", "decoder"):
            setattr(tokenizer.backend_tokenizer, step, getattr(saved, step))
    return tokenizer
