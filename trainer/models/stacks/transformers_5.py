"""The transformers-5 stack, on which every model is computed by its own `forward`. See trainer/models/forward/."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, apply_renamings
from transformers.initialization import no_init_weights

from core.base.errors import BadInput
from core.protocol.findings import Computation
from trainer.models.backbone import Backbone
from trainer.models.forward.backbones import backbone_of, own_attention
from trainer.models.forward.family import ForwardVision, vision_family
from trainer.models.forward.lm_head import LmHead
from trainer.models.stacks.base import LOCAL_ONLY, StackApi
from trainer.models.stacks.portability import RENAMED_TYPES, make_processor_portable, portable_config

transformers.logging.disable_progress_bar()


class Transformers5(StackApi):
    name = "transformers-5"
    dtype_option = "dtype"
    slow_image_option = 'backend="pil"'

    def vision_family(self, config: Any) -> ForwardVision | None:
        return vision_family(config)

    def language_model_class(self, config: Any) -> Any:
        if vision_family(config):
            return transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
        if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            raise BadInput(
                f"transformers has no causal language model of the type {config.model_type}.",
                "docs/reference/models.md lists the types that are tested.",
                cause="unknown_architecture",
            )
        return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]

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

    def backbone(self, module: Any, computation: Computation) -> Backbone:
        return backbone_of(module, computation)

    def lm_head(self, module: Any) -> nn.Module:
        return LmHead(module)

    def config_to_load(self, config: Any) -> Any:
        text = config.get_text_config()
        return text if text is not config and self.language_model_class(config).config_class is type(text) else config

    def renamer(self, module: Any) -> Callable[[str], str]:
        renamings = [each for each in get_model_conversion_mapping(module) if isinstance(each, WeightRenaming)]
        return lambda name: str(apply_renamings(name, renamings))

    def empty_model(self, model_class: Any, config: Any) -> Any:
        config = copy.deepcopy(config)  # a model writes its choice of attention there
        config._attn_implementation = own_attention(config)
        return super().empty_model(model_class, config)

    def loading_options(self, config: Any, dtype: torch.dtype) -> dict[str, Any]:
        return super().loading_options(config, dtype) | {"attn_implementation": own_attention(config)}


def _as_saved(tokenizer: Any, folder: Path) -> Any:
    """Makes a tokenizer split text as its tokenizer.json says.

    transformers 5 rebuilds those steps from the tokenizer's class, and SmolLM2's then splits numbers differently.
    """
    if (path := folder / "tokenizer.json").exists() and tokenizer.is_fast:
        saved = Tokenizer.from_file(str(path))
        for step in ("normalizer", "pre_tokenizer", "model", "decoder"):
            setattr(tokenizer.backend_tokenizer, step, getattr(saved, step))
    return tokenizer
