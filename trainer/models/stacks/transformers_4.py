"""The transformers-4.48 stack, on which a family in trainer/models/families/ computes each model type.

It imports torch only for a model's weights, so that tokenizing can do without.
"""

from __future__ import annotations

import importlib
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import transformers

from core.architectures.table import ARCHITECTURES, layer_family
from core.protocol.findings import Computation
from trainer.encoding.image_inputs import VisionFamily
from trainer.models.families.vision_inputs import FAMILIES
from trainer.models.stacks.base import LOCAL_ONLY, StackApi

if TYPE_CHECKING:
    from torch import nn

    from trainer.models.backbone import Backbone


class Transformers4(StackApi):
    name = "transformers-4.48"
    dtype_option = "torch_dtype"
    slow_image_option = "use_fast=False"
    can_keep_features = True
    tested_computation = Computation()

    def vision_family(self, config: Any) -> VisionFamily | None:
        if family := FAMILIES.get(layer_family(config.model_type, "the model")):
            layer_family(config.text_config.model_type, "the model")
        return family

    def language_model_class(self, config: Any) -> Any:
        if self.vision_family(config):
            return _layers_of(config).model_class
        return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]

    def classifier_class(self, config: Any) -> Any:
        return transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING.get(type(config), None)

    def open_tokenizer(self, folder: Path, config: Any) -> Any:
        return transformers.AutoTokenizer.from_pretrained(folder, config=config, **LOCAL_ONLY)

    def open_processor(self, folder: Path) -> Any:
        return transformers.AutoProcessor.from_pretrained(folder, **LOCAL_ONLY)

    def length_limits(self, text_config: Any) -> list[int]:
        """Our layers have no sliding window, so a sequence must fit in it."""
        has_window = ARCHITECTURES[text_config.model_type].has_sliding_window
        is_windowed = getattr(text_config, "use_sliding_window", has_window) and text_config.sliding_window
        return [text_config.sliding_window] if is_windowed else []

    def without_initialization(self) -> AbstractContextManager[None]:
        from transformers.modeling_utils import no_init_weights

        context: AbstractContextManager[None] = no_init_weights()
        return context

    def backbone(self, module: Any, computation: Computation) -> Backbone:
        from trainer.models.layer_backbone import LayerBackbone

        family = _layers_of(module.config)
        if not self.vision_family(module.config):
            return LayerBackbone(family.decoder(module.base_model), None)
        language = _layers_of(module.config.text_config)
        return LayerBackbone(language.decoder(family.language_model(module)), family.image_encoder(module))

    def lm_head(self, module: Any) -> nn.Module:
        head: nn.Module = module.get_output_embeddings()
        return head


def _layers_of(config: Any) -> Any:
    """Returns its `TextLayers` or `VisionLayers`. Each imports its model's code, so only that one is imported."""
    name = layer_family(config.model_type, "the model")
    return importlib.import_module(f"trainer.models.families.{name}").FAMILY
